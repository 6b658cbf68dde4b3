"""This module prints an episode's reward, which it finds by playing the logged actions on a fresh page.

The agent may have written the log itself. So the log supplies only actions, each of which is checked again.
"""

from __future__ import annotations

import sys

from .actions import ScreenError, parse_actions
from .session import ACTION_LOG, Session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .actions import Action, Settings

_MAX_LOG_CHARACTERS = 1 << 20
_ATTEMPTS = 3


def main(settings: Settings) -> None:
    try:
        actions = _read_log(settings)
    except (ScreenError, OSError, UnicodeError) as error:
        print(f"The log of actions cannot be played: {error}", file=sys.stderr)
        actions = []

    # A browser that fails by chance must not cost the episode its reward.
    for _ in range(_ATTEMPTS):
        try:
            print(_play(actions, settings))
            return
        except ScreenError as error:
            print(f"error: {error}", file=sys.stderr)
    sys.exit(1)


def _play(actions: list[Action], settings: Settings) -> float:
    session = Session(settings, log=None)
    try:
        for action in actions:
            session.perform(action)
    finally:
        session.stop()
    return min(max(session.result or 0, 0), 1)


def _read_log(settings: Settings) -> list[Action]:
    with open(ACTION_LOG, encoding="utf-8") as file:
        return parse_actions(file.read(_MAX_LOG_CHARACTERS), settings)
