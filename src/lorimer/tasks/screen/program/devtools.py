"""This module talks to one tab of Chromium, in the DevTools protocol over a pair of pipes."""

from __future__ import annotations

import json
import os
import select
import time

from .actions import ScreenError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .programs import Programs

_ANSWER_SECONDS = 60
_READ_BYTES = 1 << 20
_LOAD_BEGINS = ("Page.frameStartedLoading", "Network.requestWillBeSent")
_LOAD_ENDS = ("Page.frameStoppedLoading", "Network.loadingFinished", "Network.loadingFailed")


class CommandRefused(ScreenError):
    """The browser works, but has refused a command, as it does while one page gives way to the next."""


class DevTools:
    """A DevTools starts a browser, sends commands to its tab, and follows what that tab is loading."""

    def __init__(self, programs: Programs, arguments: list[str]) -> None:
        browser_input, self._commands = os.pipe()
        self._answers, browser_output = os.pipe()
        programs.start([*arguments, "--remote-debugging-pipe"], (browser_input, browser_output))
        self._programs = programs
        self._unread = b""
        self._last_id = 0
        self._session: dict[str, str] = {}
        self._loading: set[str] = set()  # the ids of frames and requests

        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", targetId=target["targetId"], flatten=True)

    def call(self, method: str, **parameters: Any) -> Any:
        """Send a command, and return its result."""
        command_id = self.send(method, **parameters)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while True:
            message = self._receive(deadline)
            if message is None:
                raise ScreenError(f"the browser did not answer within {_ANSWER_SECONDS} s")
            if message.get("id") != command_id:
                continue
            if "error" in message:
                raise CommandRefused(f"the browser refused {method}: {message['error'].get('message')}")
            return message["result"]

    def send(self, method: str, **parameters: Any) -> int:
        """Send a command without waiting for it, and return its id."""
        self._last_id += 1
        command = {"id": self._last_id, "method": method, "params": parameters, **self._session}
        try:
            os.write(self._commands, json.dumps(command).encode() + b"\0")
        except BrokenPipeError as error:
            raise self._programs.explain("the browser has stopped") from error
        return self._last_id

    def wait_for_loading(self, seconds: float) -> bool:
        """Wait until nothing is loading, and return whether anything was."""
        was_loading = bool(self._loading)
        deadline = time.monotonic() + seconds
        while self._loading:
            if self._receive(deadline) is None:
                self._loading.clear()  # A request that stays open, such as a stream, is waited for only once.
        return was_loading

    def _receive(self, deadline: float) -> dict[str, Any] | None:
        """Return the next message, or None if there is none by the deadline."""
        while b"\0" not in self._unread:
            is_ready, _, _ = select.select([self._answers], [], [], max(deadline - time.monotonic(), 0))
            if not is_ready:
                return None
            chunk = os.read(self._answers, _READ_BYTES)
            if not chunk:
                raise self._programs.explain("the browser has stopped")
            self._unread += chunk

        line, _, self._unread = self._unread.partition(b"\0")
        message: dict[str, Any] = json.loads(line.decode(errors="replace"))
        self._note_event(message.get("method"), message.get("params", {}))
        return message

    def _note_event(self, event: str | None, details: dict[str, Any]) -> None:
        subject = details.get("requestId") or details.get("frameId", "")
        if event in _LOAD_BEGINS:
            self._loading.add(subject)
        elif event in _LOAD_ENDS:
            self._loading.discard(subject)
        elif event == "Page.javascriptDialogOpening":
            # No screenshot shows an alert, and the page would wait for it forever.
            self.send("Page.handleJavaScriptDialog", accept=True)
