"""Writing a benchmark's problems into a folder of tasks."""

import hashlib
import re
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from lorimer.core.errors import InputError, first_line
from lorimer.core.records import SkippedTask
from lorimer.tasks.editing import edit_task_file
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers import apps, harbor_tasks, humaneval, json_lines, livecodebench, terminal_bench
from lorimer.tasks.importers.problem import Importable
from lorimer.tasks.importers.swe import task as swe

_READERS = {
    "terminal-bench": terminal_bench.entries,
    "humaneval": humaneval.entries,
    "apps": apps.entries,
    "livecodebench": livecodebench.entries,
    "swe": swe.entries,
    "jsonl": json_lines.entries,
    "harbor": harbor_tasks.entries,
}
_GIVE_UP_AFTER = 200
_LONGEST_NAME_BYTES = 100
# A problem that lacks a part, or has one of the wrong type, raises one of these. The others go on.
_BAD_PROBLEM = (
    *(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError),
    *(InputError, FileNotFoundError, PermissionError),
)


@dataclass
class ImportResult:
    imported: list[str] = field(default_factory=list)
    refused: list[SkippedTask] = field(default_factory=list)
    unknown_keys: list[str] = field(default_factory=list)  # a message for each


def make_folder_name(title: str) -> str:
    """Return a title's letters and digits, in any script, with a hyphen for each run of other characters."""
    characters = unicodedata.normalize("NFC", title.lower())
    kept = "".join(one if one == "_" or unicodedata.category(one)[0] in "LMN" else "-" for one in characters)
    name = re.sub("-+", "-", kept).strip("-")
    return name.encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore") or "task"


@contextmanager
def open_scratch_beside(out: Path) -> Iterator[Path]:
    """Yield a temporary folder from which a finished task can be renamed into `out`."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".lorimer-", dir=out if out.is_dir() else out.parent) as scratch:
        yield Path(scratch)


def import_tasks(
    kind: str, source: Path, out: Path, most: int | None = None, as_benchmark: bool = False
) -> ImportResult:
    """Write each problem as a task. It appears whole or not at all, and never replaces one in `out`."""
    outcome = ImportResult()
    names: dict[str, str] = {}  # of the tasks' folders, by title
    taken: set[str] = set()
    for title, read in _READERS[kind](source):
        try:
            if title in names:
                raise ValueError("an earlier task has the same id; give each task an id of its own")
            name = _free_name(title, taken)
            _write_task(read(), kind, out / name, as_benchmark)
        except _BAD_PROBLEM as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
            outcome.refused.append(SkippedTask(name=title[:200], problems=[cause[:300]]))
        else:
            names[title] = name
            taken.add(name)
        is_hopeless = len(outcome.refused) >= _GIVE_UP_AFTER and not names
        if is_hopeless or len(names) == most:
            break
    if not names:
        cause = f"; {outcome.refused[0].name}: {outcome.refused[0].problems[0]}" if outcome.refused else ""
        raise InputError(f"{source} gives no {kind} task{cause}")
    outcome.imported = list(names.values())
    outcome.unknown_keys = json_lines.unknown_keys(source) if kind == "jsonl" else []
    return outcome


def _free_name(title: str, taken: set[str]) -> str:
    """Return a folder name that no earlier task has. `hello-c++` and `hello-c#` would otherwise share one."""
    name = make_folder_name(title)
    if name in taken:
        return f"{name}-{hashlib.sha256(title.encode(errors='replace')).hexdigest()[:8]}"
    return name


def _write_task(problem: Importable, kind: str, folder: Path, as_benchmark: bool) -> None:
    with open_scratch_beside(folder.parent) as scratch:
        draft = scratch / folder.name
        problem.write(kind, draft)
        if as_benchmark:
            with edit_task_file(draft) as values:
                values["metadata"].setdefault("benchmark", kind)
        load_task(draft)  # One that a run would skip is refused now.
        if not folder.exists():
            folder.parent.mkdir(exist_ok=True)
            draft.rename(folder)
        elif hash_task(folder) != hash_task(draft):
            raise ValueError(f"{folder} exists and is different")
