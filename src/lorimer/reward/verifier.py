"""This module is the source of reward that runs a task's tests, and withholds an unearned reward."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Hashable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from lorimer.reward.forgery import measuring
from lorimer.reward.forgery.baseline import Baseline, BaselineCache
from lorimer.reward.forgery.monitored_step import MonitoredStep
from lorimer.reward.forgery.step_grader import StepGrader, describe_shortfalls, run_checked_tests
from lorimer.reward.source import Agent, Grade
from lorimer.reward.steps import StepRunner, combine_step_grades, run_oracle
from lorimer.sandbox.protocol import HarnessRecipe, Sandboxes
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.task import Task


class VerifierReward:
    """A VerifierReward is the `RewardSource` that scores an episode by its task's tests.

    Use it in one event loop, while the sandboxes are running and the tasks' folders do not change. It never
    holds two sandboxes for one episode, so a limited pool of them cannot deadlock. `test_limiter` is entered
    around each run of the tests, to limit how many run at once.
    """

    def __init__(
        self,
        sandboxes: Sandboxes,
        baselines: BaselineCache | None = None,
        test_limiter: AbstractAsyncContextManager[object] | None = None,
    ) -> None:
        self._runner = StepRunner(sandboxes, test_limiter or nullcontext())
        self._baselines = baselines or BaselineCache()
        self._task_digests: dict[Path, str] = {}
        self._control_locks: dict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._control_rewards: dict[Hashable, float] = {}

    async def grade(self, task: Task, agent: Agent, recipe: HarnessRecipe | None = None) -> Grade:
        if not task.has_tests:
            await self._runner.run_without_tests(task, agent, recipe)
            return Grade(None)

        baseline = await self._ensure_baseline(task)
        step_grader = StepGrader(baseline)
        grades = await self._runner.run(task, agent, step_grader.grade_step, recipe)

        # A step may have been rewarded although some tests did not pass. That reward stands only if the
        # oracle, too, earns it when those same tests fail.
        for index, shortfalls in step_grader.shortfalls.items():
            reason = describe_shortfalls(shortfalls)
            reward = grades[index].reward
            if not (reason and reward):
                continue
            control_reward = await self._run_control(task, baseline, index, shortfalls)
            if control_reward < min(reward, 1):
                grades[index] = grades[index].as_caught(reason)
        return combine_step_grades(task, grades)

    async def measure_baseline(self, task: Task) -> measuring.BaselineRun:
        """Run the oracle, and keep what the tests did for it as the task's baseline."""
        run = await measuring.measure_baseline(self._runner, task)
        await self._baselines.add(self._hash_task(task), run.baseline, should_store=run.works)
        return run

    async def _ensure_baseline(self, task: Task) -> Baseline:
        """Return the task's baseline, and measure it first if there is none.

        If the baseline is known, this never yields to the event loop. The episodes of a group then reach the
        engine together, and share one batch there.
        """
        digest = self._hash_task(task)
        async with self._baselines.get_lock(digest):
            baseline = self._baselines.find(digest)
            if baseline is None:
                baseline = (await self.measure_baseline(task)).baseline
            return baseline

    def _hash_task(self, task: Task) -> str:
        if task.folder not in self._task_digests:
            self._task_digests[task.folder] = hash_task(task.folder)
        return self._task_digests[task.folder]

    async def _run_control(
        self, task: Task, baseline: Baseline, index: int, failing: Collection[str]
    ) -> float:
        """Return what the oracle scores in the step at `index` when the `failing` tests are made to fail."""

        async def grade_step(monitored: MonitoredStep) -> Grade:
            run = await run_checked_tests(monitored, baseline, failing if monitored.index == index else ())
            return run.to_grade(run.read_verdict())

        key = (task.folder, index, frozenset(failing))
        async with self._control_locks[key]:
            if key not in self._control_rewards:
                shortened_task = replace(task, steps=task.steps[: index + 1])
                grades = await self._runner.run(shortened_task, run_oracle, grade_step)
                self._control_rewards[key] = grades[-1].reward or 0.0
            return self._control_rewards[key]
