"""This module writes the problems of a benchmark, or of another source, into a folder of tasks."""

import hashlib
import re
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from lorimer.core.errors import InputError, first_line
from lorimer.core.records.tasks import SkippedTask
from lorimer.tasks.editing import edit_task_file
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers import apps, harbor_tasks, humaneval, json_lines, livecodebench, terminal_bench
from lorimer.tasks.importers.base import Importable
from lorimer.tasks.importers.swe import task as swe

_READERS = {
    "terminal-bench": terminal_bench.list_entries,
    "humaneval": humaneval.list_entries,
    "apps": apps.list_entries,
    "livecodebench": livecodebench.list_entries,
    "swe": swe.list_entries,
    "jsonl": json_lines.list_entries,
    "harbor": harbor_tasks.list_entries,
}
# If this many problems are refused before any is imported, the source is probably of another kind.
_MAX_REFUSALS_WITHOUT_SUCCESS = 200
_MAX_NAME_BYTES = 100
# A problem that lacks a part, or has one of the wrong type, raises one of these. The others go on.
_BAD_PROBLEM_ERRORS = (
    *(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError),
    *(InputError, FileNotFoundError, PermissionError),
)


@dataclass
class ImportResult:
    """An ImportResult lists the tasks that an import wrote, and the problems that it refused."""

    imported: list[str] = field(default_factory=list)
    refused: list[SkippedTask] = field(default_factory=list)
    unknown_keys: list[str] = field(default_factory=list)
    """A message for each key of a JSON Lines file that has no effect."""


def import_tasks(
    kind: str, source: Path, out: Path, most: int | None = None, as_benchmark: bool = False
) -> ImportResult:
    """Write each problem of a source as a task in `out`, and stop after `most` tasks.

    A task appears complete or not at all, and never replaces an existing one. Raise InputError if the source
    gives no task.
    """
    result = ImportResult()
    name_by_title: dict[str, str] = {}
    used_names: set[str] = set()
    for title, read_problem in _READERS[kind](source):
        try:
            if title in name_by_title:
                raise ValueError("an earlier task has the same id; give each task an id of its own")
            name = _choose_unused_name(title, used_names)
            write_imported_task(read_problem(), kind, out / name, as_benchmark)
        except _BAD_PROBLEM_ERRORS as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
            result.refused.append(SkippedTask(name=title[:200], problems=[cause[:300]]))
        else:
            name_by_title[title] = name
            used_names.add(name)
            result.imported.append(name)

        is_hopeless = len(result.refused) >= _MAX_REFUSALS_WITHOUT_SUCCESS and not result.imported
        if is_hopeless or len(result.imported) == most:
            break

    if not result.imported:
        cause = f"; {result.refused[0].name}: {result.refused[0].problems[0]}" if result.refused else ""
        raise InputError(f"{source} gives no {kind} task{cause}")
    if kind == "jsonl":
        result.unknown_keys = json_lines.describe_unknown_keys(source)
    return result


def make_folder_name(title: str) -> str:
    """Return a title's letters and digits, in any script, with a hyphen for each run of other characters."""
    characters = unicodedata.normalize("NFC", title.lower())
    hyphenated = "".join(character if _is_name_character(character) else "-" for character in characters)
    name = re.sub("-+", "-", hyphenated).strip("-")
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") or "task"


@contextmanager
def open_scratch_beside(out: Path) -> Iterator[Path]:
    """Yield a temporary folder from which a finished task can be renamed into `out`."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".lorimer-", dir=out if out.is_dir() else out.parent) as scratch:
        yield Path(scratch)


def _is_name_character(character: str) -> bool:
    """Return whether a character is a letter, a combining mark, a number or an underscore."""
    return character == "_" or unicodedata.category(character)[0] in "LMN"


def _choose_unused_name(title: str, used_names: set[str]) -> str:
    """Return a folder name that no earlier task has. `hello-c++` and `hello-c#` would otherwise share one."""
    name = make_folder_name(title)
    if name in used_names:
        return f"{name}-{hashlib.sha256(title.encode(errors='replace')).hexdigest()[:8]}"
    return name


def write_imported_task(problem: Importable, kind: str, folder: Path, as_benchmark: bool) -> None:
    """Write one task, whole or not at all. Raise ValueError if a different task is in its place."""
    with open_scratch_beside(folder.parent) as scratch:
        draft = scratch / folder.name
        problem.write(kind, draft)
        if as_benchmark:
            with edit_task_file(draft) as values:
                values["metadata"].setdefault("benchmark", kind)
        load_task(draft)  # A task that a run would skip is refused now.

        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            draft.rename(folder)
        elif hash_task(folder) != hash_task(draft):
            raise ValueError(f"{folder} exists and is different")
