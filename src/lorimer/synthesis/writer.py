"""The task-writer seam."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from lorimer.curriculum.actions import Action
from lorimer.tasks.harbor import Task


class Writer(Protocol):
    def offers(self, task: Task) -> Mapping[Action, tuple[str, ...]]:
        """The actions that it can apply to this task, each with the skills that the result would have."""

    def rewrite(self, task: Task, action: Action, seed: int, folder: Path) -> str:
        """Write the new task into `folder` and return its name. The gate has yet to see it."""
