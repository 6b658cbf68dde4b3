"""Taking a sandbox through a task's steps, as Harbor does."""

import asyncio
import itertools
import math
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import cast

from lorimer.errors import TaskError
from lorimer.sandbox.base import CommandResult, Sandbox, Verdict
from lorimer.sandbox.watched import Watched
from lorimer.tasks.harbor import Step, Task
from lorimer.tasks.task_file import Healthcheck

_LONGEST_PAUSE = 0.5


async def through_steps(
    task: Task,
    sandbox: Sandbox,
    act: Callable[[Sandbox, Step], Awaitable[object]],
    room_to_test: AbstractAsyncContextManager[object] | None = None,
    surveys: dict[Path, str] | None = None,
) -> Verdict:
    """A step that the agent has kept from starting, or whose tests it swayed, scores 0 and is the last.

    `surveys` remembers how each task's sandbox begins.
    """
    await start(task, sandbox)
    verdicts = []
    for step in task.steps:
        if step is not task.steps[0] and (problem := await _begin(step, sandbox)):
            verdicts.append(Verdict(None, problem))
            break
        await act(
            watched := cast(Sandbox, Watched(sandbox, task, step, {} if surveys is None else surveys)), step
        )
        async with room_to_test or nullcontext():
            verdicts.append(last := await watched.verify())
        rewards = {"reward": -math.inf if last.reward is None else last.reward, **last.parts}
        if last.problem or any(
            rewards.get(name, -math.inf) < least for name, least in step.least_rewards.items()
        ):
            break
    if len(verdicts) == 1:
        return verdicts[0]
    counted = verdicts[-1:] if task.only_last_step_counts else verdicts
    worst = min(reversed(verdicts), key=lambda one: one.reward or 0)
    return replace(worst, reward=statistics.fmean(one.reward or 0 for one in counted))


async def start(task: Task, sandbox: Sandbox) -> None:
    """Up to where the agent of the first step begins."""
    if problem := await _begin(task.steps[0], sandbox):
        raise TaskError(problem)


async def _begin(step: Step, sandbox: Sandbox) -> str | None:
    if (result := await sandbox.turn_to(step)).exit_code:
        return f"the files of step {step.name} could not be put in place: {result.output.strip()[-200:]!r}"
    if step.files and (step.files / "setup.sh").is_file():
        result = await sandbox.run('bash "$PWD/setup.sh"', step.agent.seconds)
        if result.exit_code:
            return f"the setup.sh of step {step.name} failed: {result.output.strip()[-200:]!r}"
    problem = await ill_health(step.healthcheck, sandbox.run)
    return problem and (
        f"step {step.name}: {problem} (a process outlives its setup.sh only with metadata.keeps_processes)"
    )


async def ill_health(
    check: Healthcheck | None, run: Callable[[str, float], Awaitable[CommandResult]]
) -> str | None:
    """It waits as long as the check's retries would, but looks more often."""
    if check is None:
        return None
    deadline = time.monotonic() + check.start_period_sec + check.interval_sec * (check.retries - 1)
    for attempt in itertools.count(1):
        if not (await run(check.command, check.timeout_sec)).exit_code:
            break
        if attempt >= check.retries and time.monotonic() >= deadline:
            return f"the healthcheck {check.command!r} did not pass"
        await asyncio.sleep(min(check.interval_sec, _LONGEST_PAUSE))
    return None
