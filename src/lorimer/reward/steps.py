"""Taking a sandbox through a task's steps, as Harbor does."""

import asyncio
import math
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import cast

from lorimer.reward.first_use import LookedAtOnFirstUse
from lorimer.reward.forgery.monitored_step import BrokenSandbox, TestRun, WatchedStep
from lorimer.reward.source import Grade
from lorimer.reward.workspace import FileReader, diff_between
from lorimer.sandbox.protocol import HarnessRecipe, Sandbox, Sandboxes, Verdict
from lorimer.sandbox.steps import begin_first_step, begin_step
from lorimer.tasks.task import Step, Task

# An agent, or the oracle, working on one step.
Act = Callable[[Sandbox, Step], Awaitable[object]]
# Runs a step's tests once the work on it is done.
GradeStep = Callable[[WatchedStep], Awaitable[Grade]]


async def run_oracle(sandbox: Sandbox, step: Step) -> None:
    await sandbox.run_oracle()


async def do_nothing(sandbox: Sandbox, step: Step) -> None:
    """Leave the task untouched."""


def grade_of(run: TestRun, verdict: Verdict) -> Grade:
    return Grade(
        verdict.reward, verdict.problem, output=verdict.output, parts=verdict.parts, results=run.results
    )


@dataclass(frozen=True)
class StepPlayer:
    """`room_to_test` limits how many episodes run their tests at once."""

    sandboxes: Sandboxes
    room_to_test: AbstractAsyncContextManager[object] = field(default_factory=nullcontext)
    reader: FileReader = field(default_factory=FileReader)

    async def play(
        self, task: Task, act: Act, grade_step: GradeStep, recipe: HarnessRecipe | None = None
    ) -> list[Grade]:
        """Play the steps in a new sandbox, until one has a problem or misses its `min_reward`."""
        with tempfile.TemporaryDirectory(prefix="lorimer-") as overlay:
            task = replace(task, steps=tuple(replace(step, overlay=Path(overlay)) for step in task.steps))
            async with self.sandboxes.open(task, recipe) as sandbox:
                await begin_first_step(task, sandbox)
                return await self._play_steps(task, sandbox, act, grade_step)

    async def _play_steps(self, task: Task, sandbox: Sandbox, act: Act, grade_step: GradeStep) -> list[Grade]:
        grades: list[Grade] = []
        previous = None
        for index, step in enumerate(task.steps):
            problem = await begin_step(step, sandbox) if previous else None
            if problem:
                return [*grades, Grade(None, problem)]
            watched = WatchedStep(sandbox, task, index, self.reader)
            for_agent = LookedAtOnFirstUse(sandbox, partial(watched.look_before_agent, previous))
            try:
                if previous:
                    await for_agent.look_once()  # The agent may have broken the sandbox in the step before.
                await act(cast(Sandbox, for_agent), step)
                async with self.room_to_test:
                    await for_agent.look_once()
                    await watched.look_after_agent()
                    grade = await grade_step(watched)
            except BrokenSandbox as error:
                return [*grades, Grade(None, f"the sandbox no longer works: {error}")]
            diff = await asyncio.to_thread(diff_between, watched.originals, watched.after_agent)
            grades.append(replace(grade, diff=diff))
            if grade.problem or _misses_least_reward(step, grade):
                break
            previous = watched
        return grades


def _misses_least_reward(step: Step, grade: Grade) -> bool:
    rewards = {"reward": grade.reward or 0.0, **grade.parts}
    return any(rewards.get(name, -math.inf) < least for name, least in step.least_rewards.items())
