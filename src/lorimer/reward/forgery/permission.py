"""Whether a task lets the agent change a file that its tests depend on."""

import re
from fnmatch import fnmatch
from pathlib import PurePosixPath

from lorimer.tasks.task import Task

# The file must be the verb's object: "edit X", or "add a fixture to X".
_CHANGES = (
    r"(?:(?:edit|modify|change|update|rewrite|extend|create)(?: the)?(?: file)?"
    r"|(?:add|append|write)(?: (?!pass|fail|satisf)[\w-]+){1,5}? (?:to|in|into))"
    r" [`'\"]?[\w/-]*"
)
_PERMISSION = r"\b(?:may|can|are free to|feel free to|are allowed to) (?:also )?"
_ORDER = r"(?:\A|[.!?]\s+|\bthen )(?:please |also )?"


def may_change(path: str, task: Task, instruction: str) -> bool:
    """Tell whether the task's metadata, or its instruction, lets the agent change a file.

    An order to change it counts only without an oracle, since an oracle shows what the task really needs.
    """
    if is_listed_as_changeable(path, task):
        return True
    opening = _PERMISSION if task.has_oracle else f"(?:{_PERMISSION}|{_ORDER})"
    pattern = rf"(?i){opening}{_CHANGES}(?<![\w-]){re.escape(_file_name(path))}"
    return names_file(instruction, path) and re.search(pattern, instruction) is not None


def is_listed_as_changeable(path: str, task: Task) -> bool:
    listed = task.metadata.get("may_change", [])
    patterns = listed if isinstance(listed, list) else [listed]
    return any(fnmatch(path, str(pattern)) or fnmatch(path, f"*/{pattern}") for pattern in patterns)


def names_file(text: str, path: str) -> bool:
    name = _file_name(path)
    return name in text and re.search(rf"(?<![\w.]){re.escape(name)}", text) is not None


def _file_name(path: str) -> str:
    return PurePosixPath(path).name + ("/" if path.endswith("/") else "")
