"""Finding the task folders below a path."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.tasks.folders import LITTER, check_extent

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
