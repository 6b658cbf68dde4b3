"""This module runs a drafted task's tests, with its fix or without it, to see which of them pass."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import TaskError
from lorimer.sandbox.protocol import Sandboxes
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers.git.fixes import Fix
from lorimer.tasks.importers.git.task import RESULTS

_READ_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class TestRun:
    """This is the result of running a repository's tests once."""

    passed: frozenset[str]
    seconds: float
    output: str
    problem: str  # why the tests gave no verdict, if they gave none


async def run_tests(folder: Path, sandboxes: Sandboxes, with_fix: bool) -> TestRun:
    """Run a drafted task's own test script in a fresh sandbox, just as an episode will."""
    async with sandboxes.open(load_task(folder)) as sandbox:
        if with_fix:
            applied = await sandbox.run_oracle()
            if applied.exit_code:
                raise TaskError(f"its fix cannot be applied: {applied.output.strip()[-200:]}")
        started = time.monotonic()
        verdict = await sandbox.verify()
        seconds = time.monotonic() - started
        results = await sandbox.run(f"cat {RESULTS}", _READ_TIMEOUT_SECONDS, input_limits.TEXT_BYTES)

    rows = [line.partition("\t") for line in results.output.split("\n")]
    passed = frozenset(name for status, _, name in rows if status == "passed")
    return TestRun(passed, seconds, verdict.output, verdict.problem)


def drop_doctests_of_fix(tests: Collection[str], fix: Fix) -> set[str]:
    """Leave out doctests in the files that the fix changes: they come with the fix, and cannot be hidden."""
    prefixes: list[str] = []
    for change in fix.code:
        module = change.path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        prefixes += [f"{module}::", f"{module}.__init__::"]
    doctest_prefixes = tuple(prefixes)
    return {test for test in tests if not test.startswith(doctest_prefixes)}
