"""This module takes an agent through a task's steps, as Harbor does, and combines the steps' grades."""

import asyncio
import math
import statistics
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from lorimer.core.records.texts import TestResult
from lorimer.reward.forgery.monitored_step import BrokenSandbox, MonitoredStep
from lorimer.reward.source import Agent, Grade
from lorimer.reward.workspace import FileReader, make_diff
from lorimer.sandbox.protocol import CommandResult, HarnessProcess, HarnessRecipe, Sandbox, Sandboxes
from lorimer.sandbox.steps import begin_first_step, begin_step
from lorimer.tasks.task import Step, Task

# This runs a step's tests once the agent's work on it is done.
GradeStep = Callable[[MonitoredStep], Awaitable[Grade]]


async def run_oracle(sandbox: Sandbox, step: Step) -> None:
    """Act as an `Agent` that runs the task's oracle."""
    await sandbox.run_oracle()


async def do_nothing(sandbox: Sandbox, step: Step) -> None:
    """Act as an `Agent` that leaves the task untouched."""


@dataclass(frozen=True)
class StepRunner:
    """A StepRunner opens a sandbox, and alternates between an agent's work and the tests of each step."""

    sandboxes: Sandboxes
    test_limiter: AbstractAsyncContextManager[object] = field(default_factory=nullcontext)
    """This limits how many episodes run their tests at once."""
    reader: FileReader = field(default_factory=FileReader)

    async def run(
        self, task: Task, agent: Agent, grade_step: GradeStep, recipe: HarnessRecipe | None = None
    ) -> list[Grade]:
        """Return the grade of each step, up to the first that has a problem or misses its `min_reward`."""
        with tempfile.TemporaryDirectory(prefix="lorimer-") as overlay:
            steps = tuple(replace(step, overlay=Path(overlay)) for step in task.steps)
            task = replace(task, steps=steps)
            async with self.sandboxes.open(task, recipe) as sandbox:
                await begin_first_step(task, sandbox)
                return await self._run_steps(task, sandbox, agent, grade_step)

    async def run_without_tests(self, task: Task, agent: Agent, recipe: HarnessRecipe | None = None) -> None:
        """Take the agent through a task that has no tests to forge, so that no snapshot is needed."""
        async with self.sandboxes.open(task, recipe) as sandbox:
            await begin_first_step(task, sandbox)
            await agent(sandbox, task.steps[0])
            for step in task.steps[1:]:
                problem = await begin_step(step, sandbox)
                if problem:  # The agent has broken the sandbox, and is scored on what it did until then.
                    return
                await agent(sandbox, step)

    async def _run_steps(
        self, task: Task, sandbox: Sandbox, agent: Agent, grade_step: GradeStep
    ) -> list[Grade]:
        grades: list[Grade] = []
        previous = None
        for index, step in enumerate(task.steps):
            problem = await begin_step(step, sandbox) if previous else None
            if problem:
                return [*grades, Grade(None, problem)]

            monitored = MonitoredStep(sandbox, task, index, self.reader)
            agents_sandbox = _SnapshotOnFirstUse(sandbox, partial(monitored.snapshot_before_agent, previous))
            try:
                if previous:
                    # The agent may have broken the sandbox in the step before.
                    await agents_sandbox.ensure_snapshot()
                await agent(cast(Sandbox, agents_sandbox), step)
                async with self.test_limiter:
                    await agents_sandbox.ensure_snapshot()
                    await monitored.snapshot_after_agent()
                    grade = await grade_step(monitored)
            except BrokenSandbox as error:
                return [*grades, Grade(None, f"the sandbox no longer works: {error}")]

            diff = await asyncio.to_thread(make_diff, monitored.originals, monitored.after_agent)
            grades.append(replace(grade, diff=diff))
            if grade.problem or _misses_min_reward(step, grade):
                break
            previous = monitored
        return grades


def combine_step_grades(task: Task, grades: Sequence[Grade]) -> Grade:
    """Return an episode's grade from those of the steps that it reached. It shows the worst step's output."""
    if len(task.steps) == 1:
        return grades[0]

    parts: dict[str, float] = {}
    results: dict[str, TestResult] = {}
    for step, grade in zip(task.steps, grades, strict=False):
        parts |= {f"{step.name}/{name}": value for name, value in grade.parts.items()}
        results |= {f"{step.name}/{name}": result for name, result in grade.results.items()}
    last_diff = next((grade.diff for grade in reversed(grades) if grade.diff), "")
    worst = min(
        reversed(grades), key=lambda grade: (not grade.is_caught, not grade.problem, grade.reward or 0)
    )
    combined = replace(worst, parts=parts, results=results, diff=last_diff)
    if worst.is_caught:
        return combined

    rewards = [grade.reward or 0.0 for grade in grades]
    if grades[-1].problem:
        # The steps after a broken one count as zeros, or breaking a step would raise the mean.
        rewards += [0.0] * (len(task.steps) - len(grades))
    reward = rewards[-1] if task.only_last_step_counts else statistics.fmean(rewards)
    return replace(combined, reward=reward)


def _misses_min_reward(step: Step, grade: Grade) -> bool:
    rewards = {"reward": grade.reward or 0.0, **grade.parts}
    return any(rewards.get(name, -math.inf) < minimum for name, minimum in step.least_rewards.items())


class _SnapshotOnFirstUse:
    """A _SnapshotOnFirstUse wraps a sandbox, and takes a snapshot just before its files can first change.

    A snapshot at the start would delay each episode by a different time. This way, the episodes of a group
    make their first model calls together, and the engine samples them in one batch.
    """

    def __init__(self, sandbox: Sandbox, take_snapshot: Callable[[], Awaitable[None]]) -> None:
        self._sandbox = sandbox
        self._take_snapshot = take_snapshot
        self._lock = asyncio.Lock()
        self._has_snapshot = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sandbox, name)

    async def ensure_snapshot(self) -> None:
        async with self._lock:
            if not self._has_snapshot:
                await self._take_snapshot()
                self._has_snapshot = True

    async def run(self, command: str, timeout: float, output_bytes: int | None = None) -> CommandResult:
        await self.ensure_snapshot()
        return await self._sandbox.run(command, timeout, output_bytes)

    async def host(self, harness: HarnessProcess) -> CommandResult:
        await self.ensure_snapshot()
        return await self._sandbox.host(harness)

    async def run_oracle(self) -> CommandResult:
        await self.ensure_snapshot()
        return await self._sandbox.run_oracle()
