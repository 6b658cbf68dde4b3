"""Listing a user's folder, which may be vast or very deep."""

import itertools
import os
import re
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import InputError, TaskError
from lorimer.core.wording import format_bytes
from lorimer.tasks.files.archives import check_archive, is_shared_archive

FIRST_RELEASE_LITTER = {".DS_Store", "Thumbs.db", "__MACOSX", "__pycache__"}
_CACHES = {".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".ipynb_checkpoints"}
LITTER = FIRST_RELEASE_LITTER | _CACHES | {"desktop.ini"}
# Deeper in a task, a repository or an editor's file may be what the task is about.
_LITTER_BESIDE_TASK_FILE = re.compile(r"\.git|\.idea|\.vscode|\._.*|\..*\.sw[a-p]|.*~")
# In S3, it stands for the files that a task shares with others: see stored.py.
SHARED_LIST = "lorimer-shared-files.json"


class TooLarge(InputError):
    """A repository or an S3 folder holds more than is fetched."""


def check_fetched(source: str, sizes: Iterable[int]) -> None:
    """Refuse a source of tasks by the sizes of its files, as soon as they pass a limit."""
    total = 0
    for count, size in enumerate(sizes, 1):
        total += size
        if count > input_limits.FETCHED_FILES:
            raise TooLarge(f"{source} holds over {input_limits.FETCHED_FILES:,} files")
        if total > input_limits.FETCHED_BYTES:
            raise TooLarge(f"{source} holds over {format_bytes(input_limits.FETCHED_BYTES)}")


def walk(folder: Path, most: int) -> Iterator[Path]:
    """All that is below it, in no order. Links are not followed, and what cannot be listed is empty."""
    waiting = [(folder, 1)]
    count = 0
    while waiting:
        parent, depth = waiting.pop()
        if not (parent.is_dir() and os.access(parent, os.R_OK | os.X_OK)):
            continue
        with os.scandir(parent) as entries:
            for entry in entries:
                count += 1
                check_extent(folder, count, most, depth)
                path = parent / entry.name
                yield path
                if entry.is_dir(follow_symlinks=False):
                    waiting.append((path, depth + 1))


def check_extent(folder: Path, count: int, most: int, depth: int) -> None:
    if count > most:
        raise InputError(f"{folder} holds over {most:,} files and folders")
    if depth > input_limits.NESTING:
        raise InputError(f"{folder} has folders nested over {input_limits.NESTING} deep")


def list_task_entries(folder: Path) -> list[Path]:
    """Return everything in a task, less what file managers, editors and test runners leave behind."""
    return [path for path in entries_with_litter(folder) if not _is_litter(path, folder)]


def check_entries(folder: Path) -> None:
    """Litter too, since it is copied with the rest."""
    if (folder / SHARED_LIST).exists():
        raise TaskError(
            f"it lacks the files in {SHARED_LIST}, which its store keeps in shared-files/; "
            "fetch it with `lorimer tasks import harbor s3://... --out DIR`"
        )
    for path in entries_with_litter(folder):
        if path.is_symlink() and _leads_out(path, folder):
            raise TaskError(f"{path.relative_to(folder)} is a link that leads out of the task")
        if not (path.is_symlink() or path.is_file() or path.is_dir()):
            raise TaskError(f"{path.relative_to(folder)} is neither a file nor a folder")
        needs = os.R_OK | os.X_OK if path.is_dir() else os.R_OK
        if path.exists() and not os.access(path, needs) and not _is_litter(path, folder):
            raise TaskError(f"{path.relative_to(folder)} cannot be read")
        if is_shared_archive(path):
            check_archive(path)


def is_inside(path: Path, folder: Path) -> bool:
    return real_path(path).is_relative_to(real_path(folder))


def real_path(path: Path) -> Path:
    """`Path.resolve` raises RuntimeError at a loop of links."""
    return Path(os.path.realpath(path))


def entries_with_litter(folder: Path) -> list[Path]:
    try:
        paths = sorted(walk(folder, input_limits.TASK_ENTRIES))
    except InputError as error:
        raise TaskError(str(error)) from error
    if sum(path.lstat().st_size for path in paths) > input_limits.TASK_BYTES:
        raise TaskError(f"{folder} holds over {format_bytes(input_limits.TASK_BYTES)}")
    return paths


def _leads_out(link: Path, folder: Path) -> bool:
    """One that leaves and comes back by the folder's name would lead out of any copy."""
    target = Path(os.path.normpath(link.parent.relative_to(folder) / link.readlink()))
    return target.is_absolute() or ".." in target.parts or not is_inside(link, folder)


def _is_litter(path: Path, folder: Path) -> bool:
    parts = path.relative_to(folder).parts
    if _LITTER_BESIDE_TASK_FILE.fullmatch(parts[0]) and (folder / "task.toml").is_file():
        return True
    return not LITTER.isdisjoint(parts)


_TASK_MARKS = ("task.toml", "instruction.md", "tests/test.sh", "solution/solve.sh", "environment/Dockerfile")


def find_tasks(path: Path) -> dict[str, Path]:
    """The task folders at or below `path`, by name. A folder with any part of a task counts as one."""
    if not path.is_dir():
        raise InputError(f"there is no folder {path}")
    found = {
        folder.relative_to(path).as_posix() if folder != path else path.resolve().name: folder
        for folder in _task_folders(path)
    }
    if not found:
        raise InputError(f"{path} holds no Harbor task (a folder with instruction.md and task.toml)")
    return found


def _task_folders(root: Path) -> Iterator[Path]:
    visited, counter = set(), itertools.count(1)

    def search(folder: Path, depth: int) -> Iterator[Path]:
        if folder.resolve() in visited or not os.access(folder, os.R_OK | os.X_OK):
            return
        visited.add(folder.resolve())
        if any((folder / mark).exists() for mark in _TASK_MARKS):
            yield folder
            return
        if (folder / "run.json").is_file() and (folder / "prepare").is_dir():
            return  # a run's own copies of its tasks
        children = []
        with os.scandir(folder) as entries:
            for entry in entries:
                check_extent(root, next(counter), input_limits.COUNT, depth)
                if not entry.name.startswith(".") and entry.name not in LITTER:
                    children.append(folder / entry.name)
        for child in sorted(filter(Path.is_dir, children)):
            yield from search(child, depth + 1)

    return search(root, 1)


def iter_files(folders: Iterable[Path], left_out: Container[str] = LITTER) -> Iterator[Path]:
    """Yield the files in some folders of a loaded task, quickly."""
    waiting = [folder for folder in folders if folder.is_dir()]
    while waiting:
        folder = waiting.pop()
        with os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name in left_out:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(folder / entry.name)
                elif entry.is_file():
                    yield folder / entry.name
