"""This module records where a rewritten task came from.

The record is a file inside the task's folder, so it goes wherever the task is copied.
"""

from pathlib import Path

from pydantic import Field

from lorimer.core import input_limits
from lorimer.core.errors import InputError, TaskError
from lorimer.core.records import Document, Record
from lorimer.core.text import read_bytes
from lorimer.store.documents import parse

LINEAGE_FILE = "lineage.json"
# The name of the technique that brings a task's parent back, with the parent's own lineage.
UNDO = "undo"


class LineageEntry(Record):
    """A LineageEntry describes one rewrite: its parent task, and how the parent was changed."""

    parent: str
    parent_digest: str = Field(pattern=r"^[0-9a-f]+$")
    action: str
    direction: str
    technique: str
    partner: str | None = None  # The task that was chained to the parent, if any.


class Lineage(Document):
    """A Lineage lists the rewrites that led to a task, starting from its seed task."""

    rewrites: list[LineageEntry]


def read_lineage(folder: Path) -> list[LineageEntry]:
    """Return the rewrites that led to a task, oldest first. A seed task has none."""
    file = folder / LINEAGE_FILE
    if not file.is_file():
        return []

    try:
        return parse(read_bytes(file, input_limits.SETTINGS_BYTES), Lineage, LINEAGE_FILE).rewrites
    except RecursionError as error:
        raise TaskError(f"{LINEAGE_FILE} is nested too deeply") from error
    except InputError as error:
        raise TaskError(str(error)) from error


def write_lineage(folder: Path, rewrites: list[LineageEntry]) -> None:
    (folder / LINEAGE_FILE).unlink(missing_ok=True)
    text = Lineage(rewrites=rewrites).model_dump_json(indent=1, exclude_none=True)
    (folder / LINEAGE_FILE).write_text(text + "\n", encoding="utf-8")
