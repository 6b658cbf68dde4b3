"""Playing an episode in a sandbox, and scoring it only with a reward that it earned."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Hashable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from lorimer.reward.forgery.baseline import BaselineCache, Reference
from lorimer.reward.forgery.measuring import ReferencePlay, record_reference
from lorimer.reward.forgery.monitored_step import WatchedStep
from lorimer.reward.forgery.step_grader import StepGrader, describe, run_as_recorded
from lorimer.reward.source import Grade, grade_of_episode
from lorimer.reward.steps import Act, StepPlayer, grade_of, run_oracle
from lorimer.sandbox.protocol import HarnessRecipe, Sandboxes
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.task import Task


class VerifierReward:
    """Use it in one event loop, while the sandboxes are running and its tasks' folders do not change.

    It never holds two sandboxes for one episode, so a limited pool of them cannot deadlock.
    """

    def __init__(
        self,
        sandboxes: Sandboxes,
        references: BaselineCache | None = None,
        room_to_test: AbstractAsyncContextManager[object] | None = None,
    ) -> None:
        self._player = StepPlayer(sandboxes, room_to_test or nullcontext())
        self._references = references or BaselineCache()
        self._control_locks: dict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._digests: dict[Path, str] = {}
        self._control_rewards: dict[tuple[Path, int, frozenset[str]], float] = {}

    async def grade(self, task: Task, act: Act, recipe: HarnessRecipe | None = None) -> Grade:
        """Let `act` work on each step in a new sandbox, and grade its work."""
        reference = await self._reference_of(task)
        step_grader = StepGrader(reference)
        grades = await self._player.play(task, act, step_grader.grade_step, recipe)
        for index, shortfalls in step_grader.doubts.items():
            reason = describe(shortfalls)
            reward = grades[index].reward
            if not (reason and reward):
                continue
            most_earned = await self._control_run(task, reference, index, shortfalls)
            if most_earned < min(reward, 1):
                grades[index] = grades[index].caught(reason)
        return grade_of_episode(task, grades)

    async def measure_baseline(self, task: Task) -> ReferencePlay:
        """Play the oracle, and keep what the tests did for it as the task's reference."""
        recording = await record_reference(self._player, task)
        await self._references.add(self._digest_of(task), recording.baseline, is_sound=recording.works)
        return recording

    async def _reference_of(self, task: Task) -> Reference:
        """A known reference comes without a pause, so that episodes which start together stay together."""
        digest = self._digest_of(task)
        async with self._references.lock_for(digest):
            return self._references.find(digest) or (await self.measure_baseline(task)).baseline

    def _digest_of(self, task: Task) -> str:
        if task.folder not in self._digests:
            self._digests[task.folder] = hash_task(task.folder)
        return self._digests[task.folder]

    async def _control_run(
        self, task: Task, reference: Reference, index: int, failing: Collection[str]
    ) -> float:
        """Return what the oracle scores in one step when those checkpoints are made to fail."""

        async def grade_step(watched: WatchedStep) -> Grade:
            run = await run_as_recorded(watched, reference, failing if watched.index == index else ())
            return grade_of(run, run.verdict_from())

        key = (task.folder, index, frozenset(failing))
        async with self._control_locks[key]:
            if key not in self._control_rewards:
                grades = await self._player.play(
                    replace(task, steps=task.steps[: index + 1]), run_oracle, grade_step
                )
                self._control_rewards[key] = grades[-1].reward or 0.0
            return self._control_rewards[key]
