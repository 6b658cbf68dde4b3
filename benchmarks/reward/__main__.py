"""This benchmark measures the time that the checks on a reward add to an honest episode.

TASKS names a folder of tasks; without it, built-in tasks are used. Each task's oracle is run with the checks
and without them, in turn. Measuring the task's baseline, which a run does once, is timed separately. The
output ends with one line of JSON.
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


async def _run_without_checks(sandboxes: Sandboxes, task: Task) -> float | None:
    async with sandboxes.open(task) as sandbox:
        await sandbox.run_oracle()
        return (await sandbox.verify()).reward


async def _run_with_checks(verifier: VerifierReward, task: Task) -> float | None:
    return (await verifier.grade(task, run_oracle)).reward


async def _measure_baseline(verifier: VerifierReward, task: Task) -> float | None:
    return (await verifier.measure_baseline(task)).grade.reward


async def _time_episode(task: Task, episode: Awaitable[float | None]) -> float:
    started = time.perf_counter()
    if await episode != 1:
        raise SystemExit(f"The oracle of {task.folder.name} did not score 1.")
    return time.perf_counter() - started


async def _measure(tasks: list[Task]) -> dict[str, float]:
    """Return the mean over tasks of each task's median."""
    sandboxes = LocalSandboxes(SandboxConfig())
    verifier = VerifierReward(sandboxes)
    seconds: dict[str, list[float]] = {"without_checks_s": [], "with_checks_s": [], "baseline_s": []}
    for task in tasks:
        await _run_without_checks(sandboxes, task)  # This builds the task's image, if it has one.
        seconds["baseline_s"].append(await _time_episode(task, _measure_baseline(verifier, task)))
        plain = []
        checked = []
        for _ in range(_REPEATS):
            plain.append(await _time_episode(task, _run_without_checks(sandboxes, task)))
            checked.append(await _time_episode(task, _run_with_checks(verifier, task)))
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
