"""Finding the tests that a fix turns green and those that it leaves green, by running them."""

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

_READ_SECONDS = 60


@dataclass(frozen=True)
class TestRun:
    """`problem` says why the tests gave no verdict, if they gave none."""

    passed: frozenset[str]
    seconds: float
    output: str
    problem: str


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
        results = await sandbox.run(f"cat {RESULTS}", _READ_SECONDS, input_limits.TEXT_BYTES)
    rows = [line.partition("\t") for line in results.output.split("\n")]
    passed = frozenset(name for status, _, name in rows if status == "passed")
    return TestRun(passed, seconds, verdict.output, verdict.problem)


def drop_doctests_of_fix(names: Collection[str], fix: Fix) -> set[str]:
    """Leave out doctests in the files that the fix changes: they come with the fix, and cannot be hidden."""
    modules = [
        change.path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for change in fix.code
    ]
    prefixes = tuple(f"{module}{end}" for module in modules for end in ("::", ".__init__::"))
    return {name for name in names if not name.startswith(prefixes)}
