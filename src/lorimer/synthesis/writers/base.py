"""This module defines what a task writer is. Users import these types from `lorimer.seams`.

For each planned rewrite, Lorimer calls `Writer.write(order, desk)`. The `Order` says what to rewrite, and
how. The writer asks the `Desk` for a folder, writes a task there, and submits it as a `Draft`. The desk runs
the gate, and answers with its objections so that the writer can try again.
"""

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
    """An order is a request to rewrite one task."""

    name: str
    """The task's name in the pool."""
    task: Task
    """The task to rewrite. Its folder must not be changed."""
    action: Action
    """Whether to make it harder, easier or different, and whether in depth or in breadth."""
    seed: int
    """A seed for the writer's random choices, so that a retry writes the same task."""
    added_skills: Sequence[str] = ()
    """Skills that the rewrite should call for, besides the task's own."""
    earlier: Task | None = None
    """The task that `task` was itself rewritten from, if that is available."""


@dataclass(frozen=True)
class Draft:
    """A draft is a rewritten task that is ready for the gate."""

    folder: Path
    """The task's folder, from `Desk.new_folder`."""
    technique: str
    """A few words for how it was made, which the lineage and the report show."""
    name: str | None = None
    """Its name in the pool. The default is its parent's name and a hash."""
    partner: str | None = None
    """The name of a second task in the pool that went into it."""
    is_models: bool = False
    """Whether a language model wrote it. The gate is then stricter: tests must read even empty files."""


class Desk(Protocol):
    """A desk is a writer's workspace for one order. It gives out folders and sandboxes, and runs the gate."""

    def new_folder(self, like: Task | None = None) -> Path:
        """Return a fresh path for a draft. With `like`, the folder holds a copy of that task."""

    def sandbox(self, task: Task) -> AbstractAsyncContextManager[Sandbox]:
        """Open a sandbox of a task, in the state in which an agent would find it."""

    async def submit(self, draft: Draft) -> str | None:
        """Put a draft through the gate, and return all of the gate's objections.

        None means that the draft is accepted, and the writer should then return.
        """

    def note_failure(self, problem: str) -> None:
        """Record why an attempt gave no draft. The user is shown this if no draft is accepted."""


class Writer(Protocol):
    """A writer rewrites tasks. Lorimer gives it many orders at once, each with its own desk."""

    async def write(self, order: Order, desk: Desk) -> None:
        """Submit drafts until one is accepted, or until there is nothing more to try."""
