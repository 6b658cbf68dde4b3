"""This module hashes, compares and writes the files of a task folder."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from lorimer.core.errors import TaskError
from lorimer.tasks.files.listing import FIRST_RELEASE_JUNK, is_inside, list_all_entries, list_task_entries

# This stands in for the hash of a task over the limits. `load_task` refuses that task, and the others go on.
_TOO_LARGE = "too-large"


def hash_task(folder: Path, without: str = "") -> str:
    """Return a task's digest: a hash of its files' names and contents, except for the file `without`."""
    try:
        return _hash_paths(folder, [path for path in list_task_entries(folder) if path != folder / without])
    except TaskError:
        return _TOO_LARGE


def hash_as_first_release(folder: Path) -> str:
    """Return the digest that release 0.1.0 gave a task. That release counted caches such as .pytest_cache."""
    try:
        paths = list_all_entries(folder)
    except TaskError:
        return _TOO_LARGE
    counted = [path for path in paths if FIRST_RELEASE_JUNK.isdisjoint(path.relative_to(folder).parts)]
    return _hash_paths(folder, counted)


def has_digest(folder: Path, stored: str) -> bool:
    """Return whether a folder is the task that a run stored under a digest, whichever release stored it."""
    return stored == hash_task(folder) or stored == hash_as_first_release(folder)


def list_changed_files(before: Path, after: Path) -> list[str]:
    """Return the names of the files that only one of two tasks has, or that differ between them."""
    old = _describe_entries(before, list_task_entries(before))
    new = _describe_entries(after, list_task_entries(after))
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_paths(folder: Path, paths: Iterable[Path]) -> str:
    listing = "".join(f"{name}\0{content}\0" for name, content in _describe_entries(folder, paths).items())
    return hashlib.sha256(os.fsencode(listing)).hexdigest()[:20]


def _describe_entries(folder: Path, paths: Iterable[Path]) -> dict[str, str]:
    return {str(path.relative_to(folder)): _describe_content(path) for path in paths}


def _describe_content(path: Path) -> str:
    if path.is_symlink():
        return f"link {path.readlink()}"
    if path.is_file() and os.access(path, os.R_OK):
        return hash_file(path)
    return "no content"


def write_texts(folder: Path, texts: Mapping[str, str]) -> None:
    """Write text files by their paths below a folder. A .sh file, or a replaced executable, is executable."""
    for name, text in texts.items():
        path = folder / name
        if not is_inside(path.parent, folder):
            raise TaskError(f"{name} would be written outside the task")

        path.parent.mkdir(parents=True, exist_ok=True)
        is_script = name.endswith(".sh") or (path.is_file() and os.access(path, os.X_OK))
        path.unlink(missing_ok=True)  # It may be a link, which must not be written through.
        path.write_text(text, encoding="utf-8", errors="replace")
        path.chmod(0o755 if is_script else 0o644)
