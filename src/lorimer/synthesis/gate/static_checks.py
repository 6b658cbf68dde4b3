"""What the gate can tell without running a task."""

import re
from itertools import chain, islice

from lorimer.core import input_limits
from lorimer.synthesis.gate.leaks import leaks
from lorimer.tasks.files.listing import iter_files
from lorimer.tasks.lineage import read_lineage
from lorimer.tasks.task import Task

_MOST_PROBLEMS = 3
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")


def static_problems(task: Task) -> list[str]:
    """Return the first few problems. Links and special files were refused as the task was loaded."""
    read_lineage(task.folder)
    files = list(iter_files([task.folder]))
    megabytes = sum(path.stat().st_size for path in files) >> 20
    if len(files) > input_limits.GATE_FILES or megabytes > input_limits.GATE_MEGABYTES:
        most = f"{input_limits.GATE_FILES:,} files and {input_limits.GATE_MEGABYTES:,} MB"
        return [f"it has {len(files):,} files and {megabytes:,} MB, and a task may have {most}"]
    names = (str(path).removeprefix(f"{task.folder}/") for path in files)
    unsafe = (
        f"the name {name!r} holds a control character" for name in names if _CONTROL_CHARACTER.search(name)
    )
    return list(islice(chain(unsafe, leaks(task)), _MOST_PROBLEMS))
