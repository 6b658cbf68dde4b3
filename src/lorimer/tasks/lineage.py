"""Where a rewritten task came from. It is a file in the task, so it goes wherever the task does."""

from pathlib import Path

from pydantic import Field

from lorimer.core import input_limits
from lorimer.core.errors import InputError, TaskError
from lorimer.core.records import Document, Record
from lorimer.core.text import read_bytes
from lorimer.store.documents import parse

LINEAGE_FILE = "lineage.json"
UNDO = "undo"  # the technique that brings a task's parent back, with its own lineage


class LineageEntry(Record):
    parent: str
    parent_digest: str = Field(pattern=r"^[0-9a-f]+$")
    action: str
    direction: str
    technique: str
    partner: str | None = None  # the task that was chained to it


class Lineage(Document):
    """From the seed onwards."""

    rewrites: list[LineageEntry]


def read_lineage(folder: Path) -> list[LineageEntry]:
    if not (file := folder / LINEAGE_FILE).is_file():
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
