"""The gate that every task passes before it is used. docs/reference/tasks.md lists its checks."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from lorimer.core.concurrency import gather_or_cancel
from lorimer.core.errors import InfrastructureError, TaskError
from lorimer.core.records import Record
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.sandbox.protocol import Sandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.synthesis.gate.cache import GateCache
from lorimer.synthesis.gate.dynamic_checks import Trial
from lorimer.synthesis.gate.static_checks import static_problems
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.overlap.corpus import Corpus, DuplicateIndex
from lorimer.tasks.task import Task

_MOST_LOST = 0.1
_TRIES = 3
_UNVERIFIED = "it is unverified: with no solution/solve.sh, nothing shows that its tests can be passed"

# A task that is only for evaluation needs only working tests, so that a published benchmark stays whole.
IsEvalOnly = Callable[[str, Task], bool]


def _never(name: str, task: Task) -> bool:
    return False


class GateResult(Record):
    """`damaged_rewards` are by what was spoilt. `output` is what a failing oracle and its tests said."""

    task: str
    ok: bool
    oracle_reward: float | None = None
    noop_reward: float | None = None
    problems: list[str]
    damaged_rewards: dict[str, float | None] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)
    output: str = ""

    def failing(self, problem: str) -> "GateResult":
        return self.model_copy(update={"ok": False, "problems": [*self.problems, problem]})


class Gate:
    def __init__(
        self,
        sandboxes: Sandboxes,
        expected: int,
        concurrency: int | None = None,
        baselines: BaselineCache | None = None,
        sandbox_config: SandboxConfig | None = None,
    ) -> None:
        """Use it while the sandboxes are running, for about `expected` tasks."""
        self.sandboxes = sandboxes
        self.slots = asyncio.Semaphore(concurrency or os.cpu_count() or 1)
        self._baselines = baselines
        self._sandbox_config = sandbox_config or SandboxConfig()
        self._tolerated = max(expected * _MOST_LOST, 1)
        self._lost: set[str] = set()

    @property
    def has_given_up(self) -> bool:
        return len(self._lost) > self._tolerated

    async def check(
        self,
        name: str,
        folder: Path,
        is_eval_only: IsEvalOnly = _never,
        seed: Task | None = None,
        is_models: bool = False,
    ) -> GateResult:
        """A sandbox that keeps failing for a few tasks is their problem; for many, the infrastructure's.

        It is a rewrite's own problem too if its `seed` still starts.
        """
        async with self.slots:
            for _ in range(_TRIES):
                try:
                    task = load_task(folder)
                    baselines = BaselineCache() if self._baselines is None else self._baselines
                    trial = Trial(task, self.sandboxes, is_models, baselines, self._sandbox_config)
                    return await _result(name, trial, is_eval_only(name, task))
                except TaskError as error:
                    return GateResult(task=name, ok=False, problems=[str(error)])
                except (InfrastructureError, OSError) as error:
                    failure = error
            if not (seed and await self._starts(seed)):
                self._lost.add(name)
        if self.has_given_up:
            raise InfrastructureError(
                f"the sandboxes of {len(self._lost)} tasks failed: {failure}"
            ) from failure
        return GateResult(task=name, ok=False, problems=[str(failure)])

    async def _starts(self, task: Task) -> bool:
        with suppress(InfrastructureError, TaskError, OSError):
            async with self.sandboxes.open(task) as sandbox:
                return not (await sandbox.run("true", 60)).exit_code
        return False


async def _result(name: str, trial: Trial, is_eval_only: bool) -> GateResult:
    task = trial.task
    trial.problems += [] if is_eval_only else await asyncio.to_thread(static_problems, task)
    await trial.check_that_tests_work()
    if task.has_oracle and not (trial.problems or is_eval_only):
        await trial.check_that_tests_can_be_trusted()
    said = f"solve.sh:\n{trial.oracle_said[-1000:]}\ntests:\n{trial.oracle.output[-2000:]}"
    return GateResult(
        task=name,
        ok=not trial.problems,
        oracle_reward=trial.oracle.reward,
        noop_reward=trial.noop.reward,
        problems=trial.problems,
        damaged_rewards=trial.damaged,
        warnings=[*_warnings(task, trial.sandboxes), *trial.warnings],
        output=said if task.has_oracle and trial.oracle.reward != 1 else "",
    )


def _warnings(task: Task, sandboxes: Sandboxes) -> list[str]:
    return sandboxes.caveats(task) + ([] if task.has_oracle or task.is_benchmark else [_UNVERIFIED])


async def check_tasks(
    folders: Mapping[str, Path],
    sandboxes: Sandboxes,
    on_each: Callable[[], None] = lambda: None,
    concurrency: int | None = None,
    is_eval_only: IsEvalOnly = _never,
    passed: GateCache | None = None,
    baselines: BaselineCache | None = None,
    sandbox_config: SandboxConfig | None = None,
) -> list[GateResult]:
    """Of tasks that are nearly the same, the first good one passes."""
    gate = Gate(sandboxes, len(folders), concurrency, baselines, sandbox_config)

    async def check(name: str, folder: Path) -> GateResult:
        mark = None
        with suppress(TaskError):  # the gate will say why
            mark = passed and passed.make_key(folder, is_eval_only(name, load_task(folder)))
        is_known = passed and mark and passed.has(mark)
        result = (
            GateResult(task=name, ok=True, problems=[], warnings=_warnings(load_task(folder), sandboxes))
            if is_known
            else await gate.check(name, folder, is_eval_only)
        )
        if passed and mark and result.ok:
            await asyncio.to_thread(passed.add, mark)
        on_each()
        return result

    async with sandboxes.running():
        results = await gather_or_cancel(check(name, folder) for name, folder in folders.items())
    tasks = {result.task: load_task(folders[result.task]) for result in results if result.ok}
    duplicates = _duplicates({name: task for name, task in tasks.items() if not is_eval_only(name, task)})
    return [one.failing(duplicates[one.task]) if one.task in duplicates else one for one in results]


def _duplicates(tasks: Mapping[str, Task]) -> dict[str, str]:
    """Say of each task that repeats an earlier one which that is."""
    twins = DuplicateIndex(Corpus(tasks.values()))
    problems = {name: twins.admit(name, task) for name, task in tasks.items()}
    return {name: problem for name, problem in problems.items() if problem}


def summarize_warnings(results: Sequence[GateResult]) -> list[str]:
    """Each once, however many tasks have it."""
    holders: dict[str, list[str]] = defaultdict(list)
    for result in results:
        for warning in result.warnings:
            holders[warning].append(result.task)
    return [
        f"{first}{f' (and {len(others)} more)' if others else ''}: {text}"
        for text, (first, *others) in holders.items()
    ]
