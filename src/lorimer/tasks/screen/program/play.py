"""This module plays an oracle's actions on a task's screen."""

from __future__ import annotations

import sys

from .actions import ScreenError, parse_actions
from .session import ACTION_LOG, Session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .actions import Settings

_ORACLE_ACTIONS = "/solution/actions.jsonl"


def main(settings: Settings) -> None:
    try:
        with open(_ORACLE_ACTIONS, "rb") as file:
            data = file.read()
        encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        actions = parse_actions(data.decode(encoding), settings)
        session = Session(settings, ACTION_LOG)
        for action in actions:
            session.perform(action)
        session.stop()
    except (ScreenError, OSError, UnicodeError) as error:
        sys.exit(f"error: {error}")
