"""This module holds the gate's checks that only read a task's files: size, file names, and leaks."""

import re
from itertools import chain, islice

from lorimer.core import input_limits
from lorimer.synthesis.gate.leaks import find_leaks
from lorimer.tasks.files.listing import iter_files
from lorimer.tasks.lineage import read_lineage
from lorimer.tasks.task import Task

_MAX_PROBLEMS = 3
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")


def find_static_problems(task: Task) -> list[str]:
    """Return a task's first few problems. Links and special files were already refused when it was loaded."""
    read_lineage(task.folder)  # This raises TaskError if lineage.json is malformed.

    files = list(iter_files([task.folder]))
    megabytes = sum(path.stat().st_size for path in files) >> 20
    if len(files) > input_limits.GATE_FILES or megabytes > input_limits.GATE_MEGABYTES:
        limit = f"{input_limits.GATE_FILES:,} files and {input_limits.GATE_MEGABYTES:,} MB"
        return [f"it has {len(files):,} files and {megabytes:,} MB, and a task may have {limit}"]

    names = (str(path).removeprefix(f"{task.folder}/") for path in files)
    name_problems = (
        f"the name {name!r} holds a control character" for name in names if _CONTROL_CHARACTER.search(name)
    )
    return list(islice(chain(name_problems, find_leaks(task)), _MAX_PROBLEMS))
