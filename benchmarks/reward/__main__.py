"""The time that the checks on a reward add to an honest episode. It ends with one line of JSON.

TASKS names a folder of tasks; without it, built-in tasks are used. Each task's oracle is played with the
checks and without them, in turn. Recording the task's reference, which a run does once, is timed apart.
"""

import asyncio
import json
import os
import statistics
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path

from lorimer.reward.steps import run_oracle
from lorimer.reward.verifier import VerifierReward
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.protocol import Sandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.builtin.families import FAMILIES
from lorimer.tasks.builtin.generator import generate_specs, write_task
from lorimer.tasks.files.listing import find_tasks
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.task import Task

_REPEATS = 3


async def _without_checks(sandboxes: Sandboxes, task: Task) -> float | None:
    async with sandboxes.open(task) as sandbox:
        await sandbox.run_oracle()
        return (await sandbox.verify()).reward


async def _with_checks(grader: VerifierReward, task: Task) -> float | None:
    return (await grader.grade(task, run_oracle)).reward


async def _recording(grader: VerifierReward, task: Task) -> float | None:
    return (await grader.measure_baseline(task)).grade.reward


async def _seconds(task: Task, episode: Awaitable[float | None]) -> float:
    started = time.perf_counter()
    if await episode != 1:
        raise SystemExit(f"The oracle of {task.folder.name} did not score 1.")
    return time.perf_counter() - started


async def _measure(tasks: list[Task]) -> dict[str, float]:
    """Return the mean over tasks of each task's median."""
    sandboxes = LocalSandboxes(SandboxConfig())
    grader = VerifierReward(sandboxes)
    seconds: dict[str, list[float]] = {"without_checks_s": [], "with_checks_s": [], "reference_s": []}
    for task in tasks:
        await _without_checks(sandboxes, task)  # This builds the task's image, if it has one.
        seconds["reference_s"].append(await _seconds(task, _recording(grader, task)))
        plain = []
        checked = []
        for _ in range(_REPEATS):
            plain.append(await _seconds(task, _without_checks(sandboxes, task)))
            checked.append(await _seconds(task, _with_checks(grader, task)))
        seconds["without_checks_s"].append(statistics.median(plain))
        seconds["with_checks_s"].append(statistics.median(checked))
    return {name: round(statistics.fmean(values), 3) for name, values in seconds.items()}


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        for settings in generate_specs(list(FAMILIES), len(FAMILIES), 0, 0, "train", 0):
            write_task(settings, Path(scratch, settings.name))
        tasks = [load_task(folder) for folder in find_tasks(Path(os.environ.get("TASKS", scratch))).values()]
        print(json.dumps({"name": "reward", "tasks": len(tasks), **asyncio.run(_measure(tasks))}))


if __name__ == "__main__":
    main()
