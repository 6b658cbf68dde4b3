"""This module runs a writer on a list of orders, and puts each of its drafts through the gate."""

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
from lorimer.synthesis.gate.check import Gate, GateFactory
from lorimer.synthesis.writers.base import Draft, Order, Writer
from lorimer.tasks.editing import copy_task, mark_as_benchmark
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.lineage import UNDO, LineageEntry, read_lineage, write_lineage
from lorimer.tasks.overlap.corpus import Corpus, DuplicateIndex, HeldOutIndex
from lorimer.tasks.task import Task

# This function returns a reason why a task cannot be used, or None.
FindProblem = Callable[[Task], str | None]


@dataclass
class RewriteResult:
    """A result holds the accepted draft of one order, if any, and the reason for each failed attempt."""

    order: Order
    accepted: Draft | None = None
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Rewriter:
    """A rewriter carries out orders with any writer.

    It accepts a draft that passes the gate, repeats no other task of the `pool`, does not overlap with a
    `held_out` task, and gets no objection from `find_other_problem`. Drafts are written under `scratch`.
    """

    pool: Mapping[str, Task]
    held_out: Mapping[str, Task]
    sandboxes: Sandboxes
    scratch: Path
    concurrency: int | None = None
    find_other_problem: FindProblem = lambda task: None
    baselines: BaselineCache = field(default_factory=BaselineCache)
    sandbox_config: SandboxConfig = field(default_factory=SandboxConfig)
    create_gate: GateFactory = Gate

    async def rewrite(
        self, orders: Sequence[Order], writer: Writer, on_each: Callable[[], None]
    ) -> list[RewriteResult]:
        """Carry out the orders side by side, and return their results in the same order."""
        gate = self.create_gate(
            self.sandboxes, len(orders), self.concurrency, self.baselines, self.sandbox_config
        )
        corpus = Corpus(self.pool.values())
        held_out_index = HeldOutIndex(self.held_out, corpus)
        pool_index = DuplicateIndex(corpus)
        for name, task in self.pool.items():
            pool_index.admit(name, task)

        async def carry_out(order: Order) -> RewriteResult:
            def find_problem(task: Task) -> str | None:
                return (
                    pool_index.find_problem(task, [order.name])  # A rewrite may resemble its own parent.
                    or held_out_index.find_problem(task)
                    or self.find_other_problem(task)
                )

            result = RewriteResult(order)
            try:
                await writer.write(order, _OrderDesk(result, gate, self.scratch, find_problem))
            except (TaskError, InfrastructureError, OSError) as error:
                if gate.has_given_up:
                    raise
                result.failures.append(str(error))
            if not (result.accepted or result.failures):
                result.failures.append(f"no writer can {order.action} this task")
            on_each()
            return result

        async with gate.running():
            results = await gather_or_cancel(map(carry_out, orders))
        _reject_duplicate_drafts(results, corpus)
        return results


def _reject_duplicate_drafts(results: Sequence[RewriteResult], corpus: Corpus) -> None:
    """Withdraw each accepted draft that repeats an earlier one.

    This runs at the end and in order, so that which of two duplicates stays does not depend on timing.
    """
    index = DuplicateIndex(corpus)
    for result in results:
        draft = result.accepted
        if draft is None:
            continue
        problem = index.admit(str(draft.name), load_task(draft.folder))
        if problem:
            result.accepted = None
            result.failures.append(problem)


@dataclass(frozen=True)
class _OrderDesk:
    """This is the `Desk` that a writer gets for one order. It records what happens in `result`."""

    result: RewriteResult
    gate: Gate
    scratch: Path
    find_problem: FindProblem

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
        self.result.failures.append(problem)

    async def submit(self, draft: Draft) -> str | None:
        order = self.result.order
        try:
            name = await asyncio.to_thread(_record_lineage, order, draft)
            task = load_task(draft.folder)
            problem = self.find_problem(task) if task.has_oracle else "solution/solve.sh is missing"
        except TaskError as error:
            problem = str(error)
        if problem:
            return self._reject(draft, problem)

        checked = await self.gate.check(
            order.name, draft.folder, parent=order.task, is_model_written=draft.is_models
        )
        if not checked.ok:
            return self._reject(draft, "; ".join(checked.problems), checked.output)
        self.result.accepted = replace(draft, name=name)
        return None

    def _reject(self, draft: Draft, problem: str, output: str = "") -> str:
        """Record a draft's problem, and return what the writer is told."""
        problem = problem.replace(f"{draft.folder}/", "")
        self.note_failure(problem)
        return f"{problem}\n{output}".strip()


def _record_lineage(order: Order, draft: Draft) -> str:
    """Write into a draft where it came from, and return the name that it will have in the pool."""
    lineage = read_lineage(order.task.folder)
    if draft.technique == UNDO:
        # This draft is a copy of an earlier task, which keeps its own lineage and name.
        return _sanitize_name(lineage[-1].parent)

    if order.task.is_benchmark:
        mark_as_benchmark(draft.folder)
    entry = LineageEntry(
        parent=order.name,
        parent_digest=hash_task(order.task.folder),
        action=order.action.change,
        direction=order.action.direction,
        technique=draft.technique,
        partner=draft.partner,
    )
    write_lineage(draft.folder, [*lineage, entry])

    # The rewrite of a rewrite replaces the hash in its parent's name, so that names do not grow.
    stem = re.sub(r"-[0-9a-f]{8}$", "", order.name) if lineage else order.name
    return draft.name or f"{stem}-{hash_task(draft.folder)[:8]}"


def _sanitize_name(name: str) -> str:
    """Make a name safe to use as a folder's path. Anyone may have written the lineage that it came from."""
    return "/".join(part for part in name.split("/") if part.strip(".")) or "task"
