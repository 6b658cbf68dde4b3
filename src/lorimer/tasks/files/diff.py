"""What a rewrite changed, for people to read."""

from collections.abc import Iterator
from difflib import unified_diff
from filecmp import cmp
from pathlib import Path

from lorimer.core.text import decode
from lorimer.tasks.lineage import LINEAGE_FILE

_LARGEST_FILE = 200_000
_MOST_LINES_A_FILE = 120
_LONGEST_LINE = 1000
_LONGEST = 30_000


def diff_tasks(before: Path, after: Path) -> str:
    """A unified diff of two task folders, with the instruction first. What is long is cut short."""
    names = {
        path.relative_to(folder).as_posix()
        for folder in (before, after)
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }
    ordered = sorted(names - {LINEAGE_FILE}, key=lambda name: (not name.endswith("instruction.md"), name))
    text = "\n".join(line for name in ordered for line in _file_diff(name, before / name, after / name))
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}\n… cut short"


def _file_diff(name: str, *paths: Path) -> Iterator[str]:
    old, new = map(_content, paths)
    is_cut = old is not None and len(old) > _LARGEST_FILE
    if old == new and (not is_cut or cmp(paths[0], paths[1], shallow=False)):
        return
    yield f"=== {name}{' (new)' if old is None else ' (removed)' if new is None else ''}"
    sides = [old or b"", new or b""]
    if any(len(side) > _LARGEST_FILE or b"\0" in side for side in sides):
        sizes = [path.lstat().st_size if side else 0 for path, side in zip(paths, sides, strict=True)]
        yield f"… binary or large: {sizes[0]:,} bytes, then {sizes[1]:,}"
        return
    old_lines = decode(old or b"").splitlines()
    new_lines = decode(new or b"").splitlines()
    lines = list(unified_diff(old_lines, new_lines, lineterm="", n=2))[2:]
    yield from (line[:_LONGEST_LINE] for line in lines[:_MOST_LINES_A_FILE])
    if len(lines) > _MOST_LINES_A_FILE:
        yield f"… {len(lines) - _MOST_LINES_A_FILE:,} more lines"


def _content(path: Path) -> bytes | None:
    """A link is never followed: it could lead out of the task."""
    if path.is_symlink():
        return f"a link to {path.readlink()}".encode(errors="replace")
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return file.read(_LARGEST_FILE + 1)
