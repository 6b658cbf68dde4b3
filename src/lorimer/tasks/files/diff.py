"""This module shows what a rewrite changed in a task, as a diff for people to read."""

from collections.abc import Iterator
from difflib import unified_diff
from filecmp import cmp
from pathlib import Path

from lorimer.core.text import decode
from lorimer.tasks.lineage import LINEAGE_FILE

_MAX_FILE_BYTES = 200_000
_MAX_LINES_PER_FILE = 120
_MAX_LINE_LENGTH = 1000
_MAX_DIFF_LENGTH = 30_000


def diff_tasks(before: Path, after: Path) -> str:
    """Return a unified diff of two task folders, with the instruction first and long parts truncated."""
    names = (_list_file_names(before) | _list_file_names(after)) - {LINEAGE_FILE}
    ordered = sorted(names, key=lambda name: (not name.endswith("instruction.md"), name))
    text = "\n".join(line for name in ordered for line in _diff_file(name, before / name, after / name))
    return text if len(text) <= _MAX_DIFF_LENGTH else f"{text[:_MAX_DIFF_LENGTH]}\n… cut short"


def _list_file_names(folder: Path) -> set[str]:
    files = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return {path.relative_to(folder).as_posix() for path in files}


def _diff_file(name: str, old_path: Path, new_path: Path) -> Iterator[str]:
    old = _read_start(old_path)
    new = _read_start(new_path)
    is_truncated = old is not None and len(old) > _MAX_FILE_BYTES
    if old == new and (not is_truncated or cmp(old_path, new_path, shallow=False)):
        return

    if old is None:
        yield f"=== {name} (new)"
    elif new is None:
        yield f"=== {name} (removed)"
    else:
        yield f"=== {name}"

    old = old or b""
    new = new or b""
    if any(len(content) > _MAX_FILE_BYTES or b"\0" in content for content in (old, new)):
        old_size = old_path.lstat().st_size if old else 0
        new_size = new_path.lstat().st_size if new else 0
        yield f"… binary or large: {old_size:,} bytes, then {new_size:,}"
        return

    diff = unified_diff(decode(old).splitlines(), decode(new).splitlines(), lineterm="", n=2)
    lines = list(diff)[2:]  # The first two lines only name the files.
    yield from (line[:_MAX_LINE_LENGTH] for line in lines[:_MAX_LINES_PER_FILE])
    if len(lines) > _MAX_LINES_PER_FILE:
        yield f"… {len(lines) - _MAX_LINES_PER_FILE:,} more lines"


def _read_start(path: Path) -> bytes | None:
    """Return the start of a file, or None if it is missing. A link is not followed: it could lead outside."""
    if path.is_symlink():
        return f"a link to {path.readlink()}".encode(errors="replace")
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return file.read(_MAX_FILE_BYTES + 1)
