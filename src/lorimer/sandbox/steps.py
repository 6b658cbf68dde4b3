"""Beginning a task's steps in a sandbox, as Harbor does."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable

from lorimer.core.errors import TaskError
from lorimer.sandbox.protocol import CommandResult, Sandbox
from lorimer.tasks.harbor.task_file import Healthcheck
from lorimer.tasks.task import Step, Task

_LONGEST_PAUSE = 0.5


async def begin_first_step(task: Task, sandbox: Sandbox) -> None:
    """Up to where the agent of the first step begins."""
    if problem := await begin_step(task.steps[0], sandbox):
        raise TaskError(problem)


async def begin_step(step: Step, sandbox: Sandbox) -> str | None:
    """Put the step's files in place and run its setup. Return the problem, if there is one."""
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
