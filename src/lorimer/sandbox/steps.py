"""This module sets up each of a task's steps in a sandbox, as Harbor does: files, setup.sh, healthcheck."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable

from lorimer.core.errors import TaskError
from lorimer.sandbox.protocol import CommandResult, Sandbox
from lorimer.tasks.harbor.task_file import Healthcheck
from lorimer.tasks.task import Step, Task

_MAX_POLL_SECONDS = 0.5


async def begin_first_step(task: Task, sandbox: Sandbox) -> None:
    """Set up the first step. No agent has acted yet, so a problem is the task's and raises TaskError."""
    problem = await begin_step(task.steps[0], sandbox)
    if problem:
        raise TaskError(problem)


async def begin_step(step: Step, sandbox: Sandbox) -> str | None:
    """Put the step's files in place and run its setup. Return the problem, if there is one."""
    result = await sandbox.turn_to(step)
    if result.exit_code:
        return f"the files of step {step.name} could not be put in place: {result.output.strip()[-200:]!r}"

    if step.files and (step.files / "setup.sh").is_file():
        result = await sandbox.run('bash "$PWD/setup.sh"', step.agent.seconds)
        if result.exit_code:
            return f"the setup.sh of step {step.name} failed: {result.output.strip()[-200:]!r}"

    problem = await run_healthcheck(step.healthcheck, sandbox.run)
    if problem:
        hint = "a process outlives its setup.sh only with metadata.keeps_processes"
        return f"step {step.name}: {problem} ({hint})"
    return None


async def run_healthcheck(
    check: Healthcheck | None, run: Callable[[str, float], Awaitable[CommandResult]]
) -> str | None:
    """Repeat a healthcheck until it passes, and return the problem if it never does.

    This waits as long as the check's own retries would, but polls more often.
    """
    if check is None:
        return None

    deadline = time.monotonic() + check.start_period_sec + check.interval_sec * (check.retries - 1)
    for attempt in itertools.count(1):
        result = await run(check.command, check.timeout_sec)
        if result.exit_code == 0:
            break
        if attempt >= check.retries and time.monotonic() >= deadline:
            return f"the healthcheck {check.command!r} did not pass"
        await asyncio.sleep(min(check.interval_sec, _MAX_POLL_SECONDS))
    return None
