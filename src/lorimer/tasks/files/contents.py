"""The files of a task's folder: their hash, and writing them."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from lorimer.core.errors import TaskError
from lorimer.tasks.files.listing import (
    FIRST_RELEASE_LITTER,
    entries_with_litter,
    is_inside,
    list_task_entries,
)

_TOO_LARGE = "too-large"  # `load_task` refuses such a task, and the tasks beside it go on.


def hash_task(folder: Path, without: str = "") -> str:
    """Return a task's address, which is a hash of the names and contents of its files."""
    try:
        return _digest(folder, [path for path in list_task_entries(folder) if path != folder / without])
    except TaskError:
        return _TOO_LARGE


def hash_as_first_release(folder: Path) -> str:
    """Return the address that release 0.1.0 gave a task. It counted caches such as .pytest_cache."""
    try:
        paths = entries_with_litter(folder)
    except TaskError:
        return _TOO_LARGE
    counted = [path for path in paths if FIRST_RELEASE_LITTER.isdisjoint(path.relative_to(folder).parts)]
    return _digest(folder, counted)


def has_digest(folder: Path, stored: str) -> bool:
    """Tell whether a folder is the task that a run stored under a digest, whichever release stored it."""
    return stored == hash_task(folder) or stored == hash_as_first_release(folder)


def list_changed_files(before: Path, after: Path) -> list[str]:
    """Return the names of the files that only one of two tasks has, or that differ between them."""
    old = _contents(before, list_task_entries(before))
    new = _contents(after, list_task_entries(after))
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def _digest(folder: Path, paths: Iterable[Path]) -> str:
    listing = "".join(f"{name}\0{content}\0" for name, content in _contents(folder, paths).items())
    return hashlib.sha256(os.fsencode(listing)).hexdigest()[:20]


def _contents(folder: Path, paths: Iterable[Path]) -> dict[str, str]:
    return {str(path.relative_to(folder)): _content(path) for path in paths}


def _content(path: Path) -> str:
    if path.is_symlink():
        return f"link {path.readlink()}"
    if path.is_file() and os.access(path, os.R_OK):
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return "no content"


def write_texts(folder: Path, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        if not is_inside((path := folder / name).parent, folder):
            raise TaskError(f"{name} would be written outside the task")
        path.parent.mkdir(parents=True, exist_ok=True)
        is_script = name.endswith(".sh") or (path.is_file() and os.access(path, os.X_OK))
        path.unlink(missing_ok=True)  # it may be a link
        path.write_text(text, encoding="utf-8", errors="replace")
        path.chmod(0o755 if is_script else 0o644)
