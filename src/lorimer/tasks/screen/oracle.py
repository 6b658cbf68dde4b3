"""This module reads solution/actions.jsonl, which holds the tool calls that solve a task on its screen."""

from pathlib import Path
from typing import Any

from lorimer.core import input_limits
from lorimer.core.errors import TaskError
from lorimer.core.text import read_text
from lorimer.tasks.screen.program.actions import ScreenError, parse_actions
from lorimer.tasks.screen.settings import Screen

ACTIONS_FILE = "actions.jsonl"


def read_oracle_actions(oracle: Path, screen: Screen | None) -> list[dict[str, Any]]:
    """Return the actions beside a solve.sh. There are none if it solves the task in some other way."""
    file = oracle.with_name(ACTIONS_FILE)
    if screen is None or not file.is_file():
        return []
    try:
        return parse_actions(read_text(file, input_limits.SETTINGS_BYTES), screen.model_dump())
    except ScreenError as error:
        raise TaskError(f"solution/{ACTIONS_FILE}: {error}") from error
