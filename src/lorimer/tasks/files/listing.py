"""This module finds task folders and lists their files.

A user's folder may be huge or very deep, so the listings stop at the input limits. "Junk" means what file
managers, editors and test runners leave behind. It is not part of a task's identity.
"""

import itertools
import os
import re
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import InputError, TaskError
from lorimer.core.wording import format_bytes
from lorimer.tasks.files.archives import check_archive, is_shared_archive

FIRST_RELEASE_JUNK = {".DS_Store", "Thumbs.db", "__MACOSX", "__pycache__"}
_CACHES = {".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".ipynb_checkpoints"}
JUNK = FIRST_RELEASE_JUNK | _CACHES | {"desktop.ini"}
# These are junk only beside task.toml. Deeper down, a repository or an editor's file may be the subject.
_TOP_LEVEL_JUNK = re.compile(r"\.git|\.idea|\.vscode|\._.*|\..*\.sw[a-p]|.*~")
_TASK_PARTS = ("task.toml", "instruction.md", "tests/test.sh", "solution/solve.sh", "environment/Dockerfile")
# In S3, this file lists the files that a task shares with others. See sources/stored.py.
SHARED_LIST = "lorimer-shared-files.json"


class SourceTooLarge(InputError):
    """A git repository or an S3 folder of tasks is over the limit of what Lorimer fetches."""


def find_tasks(path: Path) -> dict[str, Path]:
    """Return the task folders at or below `path`, by name. A folder with any part of a task counts as one."""
    if not path.is_dir():
        raise InputError(f"there is no folder {path}")

    tasks = {}
    for folder in _search_for_tasks(path):
        name = path.resolve().name if folder == path else folder.relative_to(path).as_posix()
        tasks[name] = folder
    if not tasks:
        raise InputError(f"{path} holds no Harbor task (a folder with instruction.md and task.toml)")
    return tasks


def _search_for_tasks(root: Path) -> Iterator[Path]:
    visited = set()
    entry_counter = itertools.count(1)

    def search(folder: Path, depth: int) -> Iterator[Path]:
        if folder.resolve() in visited or not os.access(folder, os.R_OK | os.X_OK):
            return
        visited.add(folder.resolve())
        if any((folder / part).exists() for part in _TASK_PARTS):
            yield folder
            return
        if (folder / "run.json").is_file() and (folder / "prepare").is_dir():
            return  # This is a run, which holds its own copies of its tasks.

        children = []
        with os.scandir(folder) as entries:
            for entry in entries:
                _check_count_and_depth(root, next(entry_counter), input_limits.COUNT, depth)
                if not entry.name.startswith(".") and entry.name not in JUNK:
                    children.append(folder / entry.name)
        for child in sorted(filter(Path.is_dir, children)):
            yield from search(child, depth + 1)

    return search(root, 1)


def list_task_entries(folder: Path) -> list[Path]:
    """Return every file, link and folder of a task except junk, sorted."""
    return [path for path in list_all_entries(folder) if not _is_junk(path, folder)]


def list_all_entries(folder: Path) -> list[Path]:
    """Return every entry of a task, junk included. Raise TaskError if the task is over the limits."""
    try:
        paths = sorted(walk(folder, input_limits.TASK_ENTRIES))
    except InputError as error:
        raise TaskError(str(error)) from error
    if sum(path.lstat().st_size for path in paths) > input_limits.TASK_BYTES:
        raise TaskError(f"{folder} holds over {format_bytes(input_limits.TASK_BYTES)}")
    return paths


def walk(folder: Path, max_entries: int) -> Iterator[Path]:
    """Yield everything below a folder, in no order. Links are not followed, nor unreadable folders listed."""
    pending = [(folder, 1)]
    count = 0
    while pending:
        parent, depth = pending.pop()
        if not (parent.is_dir() and os.access(parent, os.R_OK | os.X_OK)):
            continue
        with os.scandir(parent) as entries:
            for entry in entries:
                count += 1
                _check_count_and_depth(folder, count, max_entries, depth)
                path = parent / entry.name
                yield path
                if entry.is_dir(follow_symlinks=False):
                    pending.append((path, depth + 1))


def iter_files(folders: Iterable[Path], left_out: Container[str] = JUNK) -> Iterator[Path]:
    """Yield the files in some folders of a task that has already been loaded, and so is within the limits.

    This is several times as fast as `list_task_entries`.
    """
    pending = [folder for folder in folders if folder.is_dir()]
    while pending:
        folder = pending.pop()
        with os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name in left_out:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append(folder / entry.name)
                elif entry.is_file():
                    yield folder / entry.name


def check_entries(folder: Path) -> None:
    """Raise TaskError unless a task is complete, and holds only readable files, folders and internal links.

    Junk is checked too, because it is copied with the rest.
    """
    if (folder / SHARED_LIST).exists():
        raise TaskError(
            f"it lacks the files in {SHARED_LIST}, which its store keeps in shared-files/; "
            "fetch it with `lorimer tasks import harbor s3://... --out DIR`"
        )

    for path in list_all_entries(folder):
        if path.is_symlink() and _leads_out(path, folder):
            raise TaskError(f"{path.relative_to(folder)} is a link that leads out of the task")
        if not (path.is_symlink() or path.is_file() or path.is_dir()):
            raise TaskError(f"{path.relative_to(folder)} is neither a file nor a folder")
        needed_access = os.R_OK | os.X_OK if path.is_dir() else os.R_OK
        if path.exists() and not os.access(path, needed_access) and not _is_junk(path, folder):
            raise TaskError(f"{path.relative_to(folder)} cannot be read")
        if is_shared_archive(path):
            check_archive(path)


def check_source_size(source: str, sizes: Iterable[int]) -> None:
    """Raise SourceTooLarge as soon as the sizes of a remote source's files pass a limit."""
    total = 0
    for count, size in enumerate(sizes, 1):
        total += size
        if count > input_limits.FETCHED_FILES:
            raise SourceTooLarge(f"{source} holds over {input_limits.FETCHED_FILES:,} files")
        if total > input_limits.FETCHED_BYTES:
            raise SourceTooLarge(f"{source} holds over {format_bytes(input_limits.FETCHED_BYTES)}")


def is_inside(path: Path, folder: Path) -> bool:
    """Return whether a path lies in a folder, once the links in both are followed."""
    return resolve_links(path).is_relative_to(resolve_links(folder))


def resolve_links(path: Path) -> Path:
    """Return a path with its links followed. Unlike `Path.resolve`, this does not raise at a loop."""
    return Path(os.path.realpath(path))


def _check_count_and_depth(folder: Path, count: int, max_entries: int, depth: int) -> None:
    if count > max_entries:
        raise InputError(f"{folder} holds over {max_entries:,} files and folders")
    if depth > input_limits.NESTING:
        raise InputError(f"{folder} has folders nested over {input_limits.NESTING} deep")


def _leads_out(link: Path, folder: Path) -> bool:
    """Return whether a link leaves the task, even if it comes back in, which would break in any copy."""
    target = Path(os.path.normpath(link.parent.relative_to(folder) / link.readlink()))
    return target.is_absolute() or ".." in target.parts or not is_inside(link, folder)


def _is_junk(path: Path, folder: Path) -> bool:
    parts = path.relative_to(folder).parts
    if _TOP_LEVEL_JUNK.fullmatch(parts[0]) and (folder / "task.toml").is_file():
        return True
    return not JUNK.isdisjoint(parts)
