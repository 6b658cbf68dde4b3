"""This module performs actions on a browser or a desktop, and logs them for the task's verifier."""

from __future__ import annotations

import json
import os

from .actions import ScreenError, parse_key
from .programs import Programs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .actions import Action, Settings
    from .browser import Browser
    from .desktop import Desktop

# Harbor hands this folder to a separate verifier.
ACTION_LOG = "/logs/artifacts/actions.jsonl"
# A page with a result ends after this many actions, so that a replay of them is short.
MAX_ACTIONS = 200


class Session:
    """A Session starts its screen at the first action, since a harness may connect only to list the tools.

    It writes each action to the file `log`, if that is given, with the page's `result` after that action.
    """

    def __init__(self, settings: Settings, log: str | None) -> None:
        self.screen = _create_screen(settings)
        self.result: float | None = None
        self._has_action_limit = bool(settings["result"])
        self._log = log
        self._action_count = 0
        self._programs: Programs | None = None

    @property
    def is_over(self) -> bool:
        is_out_of_actions = self._has_action_limit and self._action_count >= MAX_ACTIONS
        return self.result is not None or is_out_of_actions

    def start(self) -> None:
        if self._programs:
            return
        self._programs = Programs()
        try:
            self.screen.start(self._programs)
        except ScreenError:
            self.stop()
            raise
        self._write_log("w", "")

    def perform(self, action: Action) -> None:
        """Perform an action that has been checked. Once the episode is over, do nothing."""
        if self.is_over:
            return
        self.start()
        perform_on(self.screen, action)
        self._action_count += 1
        self.result = self.screen.read_result()
        self._write_log("a", json.dumps({**action, "result": self.result}) + "\n")

    def stop(self) -> None:
        if self._programs:
            self._programs.stop()
            self._programs = None

    def _write_log(self, mode: str, text: str) -> None:
        if self._log:
            os.makedirs(os.path.dirname(self._log), exist_ok=True)
            with open(self._log, mode, encoding="utf-8") as file:
                file.write(text)


def perform_on(screen: Browser | Desktop, action: Action) -> None:
    """Perform an action, and let the screen come to rest. A screenshot only does the latter."""
    tool = action["tool"]
    if tool == "click":
        screen.click(action["x"], action["y"], action.get("button", "left"))
    elif tool == "type":
        screen.type(action["text"])
    elif tool == "key":
        screen.press(*parse_key(action["name"]))
    elif tool == "scroll":
        screen.scroll(action["x"], action["y"], action["pixels"])
    screen.settle()


def _create_screen(settings: Settings) -> Browser | Desktop:
    # Only one of the two modules is sent into a sandbox.
    if settings["url"]:
        from .browser import Browser

        return Browser(settings)
    from .desktop import Desktop

    return Desktop(settings)
