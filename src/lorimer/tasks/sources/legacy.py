"""This module loads a task that release 0.1.0 stored in a run, and that `load_task` would now refuse.

That release read a file that was not UTF-8 as Windows-1252, and ignored most unknown keys of task.toml. Its
runs must continue with the tasks that they began with, so such a task is loaded from an equivalent copy.
"""

import tempfile
from functools import cache
from pathlib import Path

from lorimer.core.errors import InputError, TaskError
from lorimer.core.text import read_text
from lorimer.tasks.docker.compose import COMPOSE_FILES
from lorimer.tasks.editing import copy_task, edit_task_file
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.files.listing import list_task_entries
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.harbor.unknown_keys import find_unknown_keys
from lorimer.tasks.task import Task

_TEXT_FILES = {"task.toml", "instruction.md", "solve.sh", "Dockerfile", ".dockerignore", *COMPOSE_FILES}


def load_stored_task(folder: Path) -> Task:
    """Load a task from a run's store, whichever release put it there."""
    try:
        return load_task(folder)
    except TaskError:
        return load_task(_make_upgraded_copy(folder))


@cache
def _make_upgraded_copy(folder: Path) -> Path:
    copy = Path(tempfile.mkdtemp(dir=_get_scratch().name), folder.name)
    copy_task(folder, copy)
    for path in list_task_entries(copy):
        if path.name in _TEXT_FILES and path.is_file() and not _is_text(path):
            write_texts(path.parent, {path.name: path.read_text(encoding="cp1252", errors="replace")})
    with edit_task_file(copy) as values:
        for key in find_unknown_keys(values):
            del key.table[key.name]
    return copy


def _is_text(path: Path) -> bool:
    try:
        read_text(path)
    except InputError:
        return False
    return True


@cache
def _get_scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="lorimer-")
