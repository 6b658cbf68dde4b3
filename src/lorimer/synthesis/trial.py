"""Playing one task for the gate: doing nothing, the oracle twice, and damaged solutions."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from lorimer.sandbox.base import Sandbox, Sandboxes, Verdict
from lorimer.sandbox.steps import through_steps
from lorimer.synthesis.products import spoil, watching, were_there, worth_spoiling
from lorimer.tasks.harbor import Step, Task
from lorimer.tasks.tests_text import keeps_processes
from lorimer.text import read_text

_MOST_DAMAGES = 4
_DOWNLOADS = re.compile(
    r"^[^#\n]*\b(apt(-get)? install|pip3? install|uvx|uv add)|^(?>[^#\n]*?\bcurl ).*https:", re.M
)


@dataclass
class Trial:
    """With `fills_empty_files`, tests must notice contents even where the oracle wrote none."""

    task: Task
    sandboxes: Sandboxes
    fills_empty_files: bool = False
    problems: list[str] = field(default_factory=list)
    noop: Verdict = field(default_factory=lambda: Verdict(None))
    oracle: Verdict = field(default_factory=lambda: Verdict(None))
    damaged: dict[str, float | None] = field(default_factory=dict)
    oracle_said: str = ""
    _surveys: dict[Path, str] = field(default_factory=dict)
    _written: list[tuple[Step, dict[str, list[str]]]] = field(default_factory=list)

    async def check_that_tests_work(self) -> None:
        self.noop = await self._play(lambda sandbox, step: asyncio.sleep(0))
        if is_reported := self.noop.reward != 0:
            self.problems.append(
                _fault("doing nothing", self.noop, 0) + _last_words("the tests", self.noop.output)
            )
        if not self.task.has_oracle:
            return
        self.oracle = oracle = await self._play(self._solve)
        if oracle.reward != 1 and not (
            is_reported and oracle.problem and oracle.problem == self.noop.problem
        ):
            said = _last_words("solve.sh", self.oracle_said) + _last_words("the tests", oracle.output)
            self.problems.append(_fault("the oracle", oracle, 1) + said + self._hint())

    async def check_that_tests_can_be_trusted(self) -> None:
        """The tests may pass over a file that was there before, if they notice the damage to some other."""
        self.oracle = await self._play(self._solve_and_watch)
        if self.oracle.reward != 1:
            self.problems.append(
                f"it is flaky: the oracle scored 1, but on a second run {_fault('it', self.oracle, 1)}"
            )
            return
        # A server would go on with what it has read, whatever became of its files.
        for step, groups in self._written if not keeps_processes(self.task) else ():
            before = len(self.damaged)
            for label in list(groups)[:_MOST_DAMAGES] if len(groups) > 1 else ():
                await self._damage(step, label, groups[label], only_if_new=True)
            if groups and len(self.damaged) == before:
                await self._damage(step, ", ".join(groups), [path for own in groups.values() for path in own])

    async def _play(self, act: Callable[[Sandbox, Step], Awaitable[None]]) -> Verdict:
        async with self.sandboxes.open(self.task) as sandbox:
            return await through_steps(self.task, sandbox, act, surveys=self._surveys)

    async def _solve(self, sandbox: Sandbox, step: Step) -> None:
        self.oracle_said = (await sandbox.run_oracle()).output

    async def _solve_and_watch(self, sandbox: Sandbox, step: Step) -> None:
        _, products = await watching(sandbox, self._solve(sandbox, step))
        if step is self.task.steps[-1] or not self.task.only_last_step_counts:
            self._written.append((step, worth_spoiling(products, step.instruction)))

    async def _damage(self, target: Step, label: str, paths: list[str], only_if_new: bool = False) -> None:
        was_spoilt = False

        async def solve_and_spoil(sandbox: Sandbox, step: Step) -> None:
            nonlocal was_spoilt
            if step is target and only_if_new and await were_there(sandbox, paths):
                return
            await sandbox.run_oracle()
            if step is target:
                was_spoilt = await spoil(sandbox, paths, self.fills_empty_files)

        verdict = await self._play(solve_and_spoil)
        if was_spoilt:
            label += f" in step {target.name}" if target.name else ""
            self.damaged[label] = verdict.reward
            if (verdict.reward or 0) >= 1:
                self.problems.append(f"the tests pass a damaged solution: it scores 1 with {label} spoilt")

    def _hint(self) -> str:
        scripts = [one / "test.sh" for step in self.task.steps for one in step.tests]
        downloads = any(_DOWNLOADS.search(read_text(one)) for one in scripts if one.is_file())
        if downloads and not self.sandboxes.is_online:
            return "; its tests download, with no network: `lorimer tasks import harbor` mends that"
        if keeps_processes(self.task):
            return (
                "; its processes stay for the tests, which takes root's powers from it: "
                "see metadata.keeps_processes"
            )
        return ""


def _fault(who: str, verdict: Verdict, wanted: int) -> str:
    return verdict.problem or f"{who} scores {verdict.reward:g}, not {wanted}"


def _last_words(speaker: str, output: str) -> str:
    last_line = output.strip().rpartition("\n")[2]
    return f"; {speaker} said {last_line[-200:]!r}" if last_line else ""
