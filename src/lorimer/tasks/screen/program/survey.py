"""This module opens many pages in one browser, and prints a line of JSON about each for an importer.

Besides a browser's settings, it takes `urls` and a `script`. That script defines `describePage()`, which
returns an object, and `nextAction()`, which returns the oracle's next action or else null.
"""

from __future__ import annotations

import json
import sys

from .actions import ScreenError, check_action
from .browser import Browser
from .devtools import CommandRefused
from .programs import Programs
from .session import MAX_ACTIONS, perform_on

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .actions import Action, Settings


def main(settings: Settings) -> None:
    programs = Programs()
    try:
        browser = Browser(settings)
        browser.start(programs)
        for url in settings["urls"]:
            print(json.dumps(_survey_page(browser, url, settings)), flush=True)
    except ScreenError as error:
        sys.exit(str(error))
    finally:
        programs.stop()


def _survey_page(browser: Browser, url: str, settings: Settings) -> dict[str, Any]:
    actions: list[Action] = []
    try:
        browser.open(url)
        browser.evaluate(settings["script"])
        description = browser.evaluate("describePage()")
        while browser.read_result() is None and len(actions) < MAX_ACTIONS:
            call = browser.evaluate("nextAction()")
            if call is None:
                break
            actions.append(check_action(call["tool"], call, settings))
            perform_on(browser, actions[-1])
        return {**description, "actions": actions, "result": browser.read_result()}
    except CommandRefused as error:
        return {"problem": str(error)}
