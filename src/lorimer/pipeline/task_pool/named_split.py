"""This module reads the split that a user names, in a task's metadata or with evaluation.held_out."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from lorimer.config.whole import Config
from lorimer.core.errors import TaskError
from lorimer.core.records.tasks import SplitName
from lorimer.tasks.lineage import read_lineage
from lorimer.tasks.rows.fields import get_field
from lorimer.tasks.task import Task

_TRAIN_WORDS = ("train", "training")
_HELD_OUT_WORDS = (
    "held-out",
    "heldout",
    "holdout",
    "test",
    "eval",
    "evaluation",
    "validation",
    "valid",
    "val",
    "dev",
)


def read_named_split(name: str, task: Task, config: Config) -> SplitName | None:
    """Return the split that the user has named for a task, if any. The config overrides the metadata."""
    if any(_matches(pattern, name, task) for pattern in config.evaluation.held_out):
        return "held-out"
    written = get_field(task.metadata, "split") if task.is_row else task.metadata.get("split")
    word = "-".join(str("" if written is None else written).lower().replace("_", " ").split())
    if word in _HELD_OUT_WORDS:
        return "held-out"
    if word in _TRAIN_WORDS:
        return "train"
    if word and not config.evaluation.held_out:
        raise TaskError(
            f'its split is {str(written)[:80]!r}; write "train" or "held-out", or set evaluation.held_out'
        )
    return None


def find_unmatched_patterns(tasks: Mapping[str, Task], config: Config) -> list[str]:
    """Return the patterns of evaluation.held_out that name none of these tasks."""
    return [
        pattern
        for pattern in config.evaluation.held_out
        if not any(_matches(pattern, name, task) for name, task in tasks.items())
    ]


def _matches(pattern: str, name: str, task: Task) -> bool:
    """Tell whether a pattern names the task, a folder above it, its id, its group, or its seed."""
    labels = [name]
    if task.is_row:
        values = [get_field(task.metadata, key) for key in ("id", "name", "group")]
        labels += [str(value) for value in values if value is not None]
    else:
        labels += [str(task.metadata[key]) for key in ("id", "group") if key in task.metadata]
        labels += [rewrite.parent for rewrite in read_lineage(task.folder)[:1]]

    is_in_folder = fnmatchcase(name, pattern.rstrip("/") + "/*")
    return is_in_folder or any(label == pattern or fnmatchcase(label, pattern) for label in labels)
