"""This module puts tasks through the gate: `check_tasks` takes a set of tasks, and `Gate.check` takes one."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

from pydantic import Field

from lorimer.core.concurrency import gather_or_cancel
from lorimer.core.errors import InfrastructureError, TaskError
from lorimer.core.records import Record
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.sandbox.protocol import Sandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.synthesis.gate.cache import GateCache
from lorimer.synthesis.gate.dynamic_checks import DynamicChecks
from lorimer.synthesis.gate.static_checks import find_static_problems
from lorimer.tasks.harbor.reader import NEEDS_REWARD, has_tests_folder, load_task
from lorimer.tasks.overlap.corpus import Corpus, DuplicateIndex
from lorimer.tasks.task import Task

_MAX_ATTEMPTS = 3
_MAX_SHARE_OF_SANDBOX_FAILURES = 0.1
_START_TIMEOUT_SECONDS = 60
_UNVERIFIED = "it is unverified: with no solution/solve.sh, nothing shows that its tests can be passed"
_NO_TESTS = "it has no tests, so only the config's [reward] scores it"

# This function says, from a task's name and the task, whether the task is used only for evaluation.
# Such a task needs only working tests, so that a published benchmark stays whole.
IsEvalOnly = Callable[[str, Task], bool]


def never_eval_only(name: str, task: Task) -> bool:
    return False


class GateResult(Record):
    """A result says whether one task passed the gate, and holds the evidence."""

    task: str
    ok: bool
    oracle_reward: float | None = None
    noop_reward: float | None = None
    """The reward for doing nothing."""
    problems: list[str]
    damaged_rewards: dict[str, float | None] = Field(default_factory=dict)
    """The reward of each corrupted solution, by the files that were corrupted."""
    warnings: list[str] = Field(default_factory=list)
    output: str = ""
    """What the oracle and the tests printed, if the oracle failed."""

    def failing(self, problem: str) -> "GateResult":
        """Return a failed copy of this result, with one more problem."""
        return self.model_copy(update={"ok": False, "problems": [*self.problems, problem]})


class Gate:
    """A gate checks tasks one by one. Use it while the sandboxes are running, as in `running`.

    If sandboxes keep failing for a few tasks, those tasks are at fault, and are rejected. If they fail for
    over a tenth of `expected_tasks`, the infrastructure is at fault, and the gate gives up.

    A task without tests passes only with `has_reward`, which says that something else will score it.
    """

    def __init__(
        self,
        sandboxes: Sandboxes,
        expected_tasks: int,
        concurrency: int | None = None,
        baselines: BaselineCache | None = None,
        sandbox_config: SandboxConfig | None = None,
        has_reward: bool = False,
    ) -> None:
        self._has_reward = has_reward
        self.sandboxes = sandboxes
        self.slots = asyncio.Semaphore(concurrency or os.cpu_count() or 1)
        self._baselines = baselines
        self._sandbox_config = sandbox_config or SandboxConfig()
        self._max_sandbox_failures = max(expected_tasks * _MAX_SHARE_OF_SANDBOX_FAILURES, 1)
        self._tasks_with_sandbox_failures: set[str] = set()

    @property
    def has_sandbox_failures(self) -> bool:
        return bool(self._tasks_with_sandbox_failures)

    @property
    def has_given_up(self) -> bool:
        return len(self._tasks_with_sandbox_failures) > self._max_sandbox_failures

    def running(self) -> AbstractAsyncContextManager[None]:
        """Keep running what the checks need, during the block."""
        return self.sandboxes.running()

    async def check(
        self,
        name: str,
        folder: Path,
        is_eval_only: IsEvalOnly = never_eval_only,
        parent: Task | None = None,
        is_model_written: bool = False,
    ) -> GateResult:
        """Check one task. Raise InfrastructureError if the gate gives up.

        For a rewrite, `parent` is the task that it was made from. If the parent's sandbox still starts,
        the failure of the rewrite's sandbox does not count against the infrastructure.
        """
        async with self.slots:
            for _ in range(_MAX_ATTEMPTS):
                try:
                    task = load_task(folder)
                    return await self._run_checks(name, task, is_eval_only(name, task), is_model_written)
                except TaskError as error:
                    return GateResult(task=name, ok=False, problems=[str(error)])
                except (InfrastructureError, OSError) as error:
                    failure = error
            parent_starts = parent is not None and await self._can_start(parent)
            if not parent_starts:
                self._tasks_with_sandbox_failures.add(name)

        if self.has_given_up:
            count = len(self._tasks_with_sandbox_failures)
            raise InfrastructureError(f"the sandboxes of {count} tasks failed: {failure}") from failure
        return GateResult(task=name, ok=False, problems=[str(failure)])

    async def _run_checks(
        self, name: str, task: Task, is_eval_only: bool, is_model_written: bool
    ) -> GateResult:
        if not (task.has_tests or self._has_reward):
            raise TaskError(f"tests/test.sh is missing; add it, or {NEEDS_REWARD}")
        static_problems = [] if is_eval_only else await asyncio.to_thread(find_static_problems, task)

        baselines = BaselineCache() if self._baselines is None else self._baselines
        checks = DynamicChecks(
            task, self.sandboxes, baselines, self._sandbox_config, fill_empty_files=is_model_written
        )
        if task.has_tests:
            await checks.check_noop_and_oracle()
        else:
            await checks.check_sandbox_starts()
        runs_oracle = task.has_tests and task.has_oracle
        if runs_oracle and not (static_problems or checks.problems or is_eval_only):
            await checks.check_flakiness_and_corruption()

        output = ""
        if runs_oracle and checks.oracle_grade.reward != 1:
            output = (
                f"solve.sh:\n{checks.oracle_output[-1000:]}\ntests:\n{checks.oracle_grade.output[-2000:]}"
            )
        problems = static_problems + checks.problems
        return GateResult(
            task=name,
            ok=not problems,
            oracle_reward=checks.oracle_grade.reward,
            noop_reward=checks.noop_grade.reward,
            problems=problems,
            damaged_rewards=checks.corrupted_rewards,
            warnings=_list_static_warnings(task, self.sandboxes) + checks.warnings,
            output=output,
        )

    async def _can_start(self, task: Task) -> bool:
        with suppress(InfrastructureError, TaskError, OSError):
            async with self.sandboxes.open(task) as sandbox:
                result = await sandbox.run("true", _START_TIMEOUT_SECONDS)
                return result.exit_code == 0
        return False


# This function takes the arguments of Gate, by position.
GateFactory = Callable[..., Gate]


async def check_tasks(
    folders: Mapping[str, Path],
    sandboxes: Sandboxes,
    on_each: Callable[[], None] = lambda: None,
    concurrency: int | None = None,
    is_eval_only: IsEvalOnly = never_eval_only,
    cache: GateCache | None = None,
    baselines: BaselineCache | None = None,
    sandbox_config: SandboxConfig | None = None,
    has_reward: bool = False,
    create_gate: GateFactory = Gate,
) -> list[GateResult]:
    """Check the tasks in these folders, and return their results in the same order.

    Of tasks that are nearly the same, only the first good one passes. `on_each` is called after each task.
    """
    gate = create_gate(sandboxes, len(folders), concurrency, baselines, sandbox_config, has_reward)

    async def check(name: str, folder: Path) -> GateResult:
        key = None
        if cache and (has_reward or has_tests_folder(folder)):
            with suppress(TaskError):  # The gate will report why the task cannot be loaded.
                key = cache.make_key(folder, is_eval_only(name, load_task(folder)))

        if cache and key and cache.has(key):
            warnings = _list_static_warnings(load_task(folder), sandboxes)
            result = GateResult(task=name, ok=True, problems=[], warnings=warnings)
        else:
            result = await gate.check(name, folder, is_eval_only)

        if cache and key and result.ok:
            await asyncio.to_thread(cache.add, key)
        on_each()
        return result

    async with gate.running():
        results = await gather_or_cancel(check(name, folder) for name, folder in folders.items())
    return _reject_duplicates(results, folders, is_eval_only)


def _reject_duplicates(
    results: Sequence[GateResult], folders: Mapping[str, Path], is_eval_only: IsEvalOnly
) -> list[GateResult]:
    """Fail each training task that repeats an earlier one which has passed."""
    passed = {result.task: load_task(folders[result.task]) for result in results if result.ok}
    for_training = {name: task for name, task in passed.items() if not is_eval_only(name, task)}
    index = DuplicateIndex(Corpus(for_training.values()))
    problems = {name: index.admit(name, task) for name, task in for_training.items()}

    final_results = []
    for result in results:
        problem = problems.get(result.task)
        final_results.append(result.failing(problem) if problem else result)
    return final_results


def _list_static_warnings(task: Task, sandboxes: Sandboxes) -> list[str]:
    if not task.has_tests:
        return [*sandboxes.caveats(task), _NO_TESTS]
    is_unverified = not (task.has_oracle or task.is_benchmark)
    return sandboxes.caveats(task) + ([_UNVERIFIED] if is_unverified else [])


def summarize_warnings(results: Sequence[GateResult]) -> list[str]:
    """Return one line for each distinct warning, which names the first task that has it."""
    tasks_by_warning: dict[str, list[str]] = defaultdict(list)
    for result in results:
        for warning in result.warnings:
            tasks_by_warning[warning].append(result.task)

    lines = []
    for warning, (first_task, *other_tasks) in tasks_by_warning.items():
        others = f" (and {len(other_tasks)} more)" if other_tasks else ""
        lines.append(f"{first_task}{others}: {warning}")
    return lines
