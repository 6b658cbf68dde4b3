"""The task-writer seam."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lorimer.curriculum.actions import Action
from lorimer.sandbox.protocol import Sandbox
from lorimer.tasks.task import Task


@dataclass(frozen=True)
class Order:
    """`earlier` is the task that this one was rewritten from, if it is at hand."""

    name: str
    task: Task
    action: Action
    seed: int
    added_skills: Sequence[str] = ()
    earlier: Task | None = None


@dataclass(frozen=True)
class Draft:
    """Without a `name`, it is called after its seed."""

    folder: Path
    technique: str
    name: str | None = None
    partner: str | None = None
    is_models: bool = False


class Desk(Protocol):
    """Where one order is worked on."""

    def new_folder(self, like: Task | None = None) -> Path:
        """Empty, or holding a copy of that task."""

    def sandbox(self, task: Task) -> AbstractAsyncContextManager[Sandbox]: ...

    async def submit(self, draft: Draft) -> str | None:
        """None if the gate accepts it, which ends the work. Otherwise all that the gate has to say."""

    def note_failure(self, problem: str) -> None:
        """Of an attempt that gave no draft."""


class Writer(Protocol):
    async def write(self, order: Order, desk: Desk) -> None:
        """Submit drafts until one is accepted, or there is nothing more to try."""
