"""Carrying out orders: a writer drafts, and the gate judges."""

import asyncio
import re
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from lorimer.core.concurrency import gather_or_cancel
from lorimer.core.errors import InfrastructureError, TaskError
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.sandbox.protocol import Sandbox, Sandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.sandbox.steps import begin_first_step
from lorimer.synthesis.gate.check import Gate
from lorimer.synthesis.writers.base import Draft, Order, Writer
from lorimer.tasks.editing import copy_task, mark_as_benchmark
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.lineage import UNDO, LineageEntry, read_lineage, write_lineage
from lorimer.tasks.overlap.corpus import Corpus, DuplicateIndex, HeldOutIndex
from lorimer.tasks.task import Task


@dataclass
class RewriteResult:
    """`failures` has one entry for each attempt that came to nothing."""

    order: Order
    accepted: Draft | None = None
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Rewriter:
    """`screen` may name one more reason why a task cannot be used. Drafts are made under `scratch`."""

    pool: Mapping[str, Task]
    held_out: Mapping[str, Task]
    sandboxes: Sandboxes
    scratch: Path
    at_once: int | None = None
    screen: Callable[[Task], str | None] = lambda task: None
    baselines: BaselineCache = field(default_factory=BaselineCache)
    sandbox_config: SandboxConfig = field(default_factory=SandboxConfig)

    async def rewrite(
        self, orders: Sequence[Order], writer: Writer, on_each: Callable[[], None]
    ) -> list[RewriteResult]:
        gate = Gate(self.sandboxes, len(orders), self.at_once, self.baselines, self.sandbox_config)
        corpus = Corpus(self.pool.values())
        held_out = HeldOutIndex(self.held_out, corpus)
        known = DuplicateIndex(corpus)
        for name, task in self.pool.items():
            known.admit(name, task)

        async def carry_out(order: Order) -> RewriteResult:
            def screen(task: Task) -> str | None:
                return (
                    known.find_problem(task, [order.name]) or held_out.find_problem(task) or self.screen(task)
                )

            desk = _Desk(RewriteResult(order), gate, self.scratch, screen)
            try:
                await writer.write(order, desk)
            except (TaskError, InfrastructureError, OSError) as error:
                if gate.has_given_up:
                    raise
                desk.note_failure(str(error))
            if not (desk.outcome.accepted or desk.outcome.failures):
                desk.note_failure(f"no writer can {order.action} this task")
            on_each()
            return desk.outcome

        async with self.sandboxes.running():
            outcomes = await gather_or_cancel(map(carry_out, orders))
        # Afterwards and in order, so that which of two twins stays does not depend on timing.
        new = DuplicateIndex(corpus)
        for outcome in outcomes:
            if (draft := outcome.accepted) and (
                problem := new.admit(str(draft.name), load_task(draft.folder))
            ):
                outcome.accepted = None
                outcome.failures.append(problem)
        return outcomes


@dataclass(frozen=True)
class _Desk:
    outcome: RewriteResult
    gate: Gate
    scratch: Path
    screen: Callable[[Task], str | None]

    def new_folder(self, like: Task | None = None) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.scratch), "task")
        if like:
            copy_task(like.folder, folder)
        return folder

    @asynccontextmanager
    async def sandbox(self, task: Task) -> AsyncIterator[Sandbox]:
        async with self.gate.slots, self.gate.sandboxes.open(task) as sandbox:
            await begin_first_step(task, sandbox)
            yield sandbox

    def note_failure(self, problem: str) -> None:
        self.outcome.failures.append(problem)

    async def submit(self, draft: Draft) -> str | None:
        order, output = self.outcome.order, ""
        try:
            name = await asyncio.to_thread(_stamp, order, draft)
            task = load_task(draft.folder)
            problem = self.screen(task) if task.has_oracle else "solution/solve.sh is missing"
        except TaskError as error:
            problem = str(error)
        if not problem:
            result = await self.gate.check(
                order.name, draft.folder, seed=order.task, is_models=draft.is_models
            )
            problem, output = "; ".join(result.problems), result.output
        if not problem:
            self.outcome.accepted = replace(draft, name=name)
            return None
        self.note_failure(problem := problem.replace(f"{draft.folder}/", ""))
        return f"{problem}\n{output}".strip()


def _plain(name: str) -> str:
    """A lineage may be anyone's, and a name becomes a folder."""
    return "/".join(part for part in name.split("/") if part.strip(".")) or "task"


def _stamp(order: Order, draft: Draft) -> str:
    """Gives a draft its lineage, and returns its name."""
    history = read_lineage(order.task.folder)
    if draft.technique == UNDO:
        return _plain(history[-1].parent)
    if order.task.is_benchmark:
        mark_as_benchmark(draft.folder)
    descent = LineageEntry(
        parent=order.name,
        parent_digest=hash_task(order.task.folder),
        action=order.action.change,
        direction=order.action.direction,
        technique=draft.technique,
        partner=draft.partner,
    )
    write_lineage(draft.folder, [*history, descent])
    stem = re.sub(r"-[0-9a-f]{8}$", "", order.name) if history else order.name
    return draft.name or f"{stem}-{hash_task(draft.folder)[:8]}"
