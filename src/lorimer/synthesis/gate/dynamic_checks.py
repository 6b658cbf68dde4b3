"""Playing one task for the gate: doing nothing, the oracle twice, and damaged solutions."""

import re
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from lorimer.core.text import decode
from lorimer.harness.extensions import TaskExtensions
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.reward.results import find_error_line
from lorimer.reward.source import Grade
from lorimer.reward.verifier import VerifierReward
from lorimer.sandbox.protocol import Sandbox, Sandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.synthesis.gate.written_files import Products, spoil, watching, were_there, worth_spoiling
from lorimer.tasks.scripts import keeps_processes
from lorimer.tasks.task import Step, Task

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
    baselines: BaselineCache = field(default_factory=BaselineCache)
    sandbox_config: SandboxConfig = field(default_factory=SandboxConfig)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    noop: Grade = field(default_factory=lambda: Grade(None))
    oracle: Grade = field(default_factory=lambda: Grade(None))
    damaged: dict[str, float | None] = field(default_factory=dict)
    oracle_said: str = ""
    _written: list[tuple[Step, dict[str, list[str]]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._grader = VerifierReward(self.sandboxes, self.baselines)

    async def check_that_tests_work(self) -> None:
        """Record the task's reference, and check what doing nothing and the oracle score."""
        recording = await self._grader.measure_baseline(self.task)
        if recording.works and recording.files_without_markers:
            self.warnings.append(
                f"its tests fail once {min(recording.files_without_markers)} has markers, so it has "
                "none, and a solution that exits early from there may not be caught"
            )
        if recording.works and not recording.baseline.is_instrumented:
            self.warnings.append(
                "its tests work only unchanged, so a reward that a solution writes may not be caught"
            )
        self.noop = await self._grader.grade(self.task, self._only_connect)
        is_noop_wrong = self.noop.reward != 0
        if is_noop_wrong:
            self.problems.append(_fault("doing nothing", self.noop, 0) + _what_tests_said(self.noop))
        if not self.task.has_oracle:
            return
        self.oracle = recording.grade
        self.oracle_said = recording.oracle_output
        is_same_problem = is_noop_wrong and self.oracle.problem and self.oracle.problem == self.noop.problem
        if self.oracle.reward != 1 and not is_same_problem:
            said = _quoted("solve.sh", self.oracle_said) + _what_tests_said(self.oracle)
            self.problems.append(_fault("the oracle", self.oracle, 1) + said + self._hint())
        elif recording.is_flaky:
            self.problems.append("it is flaky: the oracle failed once, and then scored 1")

    async def check_that_tests_can_be_trusted(self) -> None:
        """The tests may pass over a file that was there before, if they notice the damage to some other."""
        self.oracle = await self._grader.grade(self.task, self._solve_and_watch)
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

    async def _only_connect(self, sandbox: Sandbox, step: Step) -> None:
        """Do no work, but raise TaskError if one of the task's MCP servers does not start."""
        extensions = TaskExtensions.for_step(
            self.task, self.sandbox_config, step.name == self.task.steps[0].name
        )
        async with extensions.connect(sandbox):
            pass

    async def _solve(self, sandbox: Sandbox, step: Step) -> None:
        self.oracle_said = (await sandbox.run_oracle()).output

    async def _solve_and_watch(self, sandbox: Sandbox, step: Step) -> None:
        _, products = await watching(sandbox, self._solve(sandbox, step))
        if step.name == self.task.steps[-1].name or not self.task.only_last_step_counts:
            self._written.append((step, worth_spoiling(_seen_by_tests(products, step), step.instruction)))

    async def _damage(self, target: Step, label: str, paths: list[str], only_if_new: bool = False) -> None:
        was_spoilt = False

        async def solve_and_spoil(sandbox: Sandbox, step: Step) -> None:
            nonlocal was_spoilt
            if step.name == target.name and only_if_new and await were_there(sandbox, paths):
                return
            await sandbox.run_oracle()
            if step.name == target.name:
                was_spoilt = await spoil(sandbox, paths, self.fills_empty_files)

        verdict = await self._grader.grade(self.task, solve_and_spoil)
        if was_spoilt:
            label += f" in step {target.name}" if target.name else ""
            self.damaged[label] = verdict.reward
            if (verdict.reward or 0) >= 1:
                self.problems.append(f"the tests pass a damaged solution: it scores 1 with {label} spoilt")

    def _hint(self) -> str:
        scripts = [one / "test.sh" for step in self.task.steps for one in step.tests]
        downloads = any(_DOWNLOADS.search(decode(one.read_bytes())) for one in scripts if one.is_file())
        if downloads and not self.sandboxes.is_online:
            return "; its tests download, with no network: `lorimer tasks import harbor` mends that"
        if keeps_processes(self.task):
            return (
                "; its processes stay running for the tests, so in a container it has none of root's "
                "capabilities: metadata.keeps_processes = false changes that"
            )
        return ""


def _seen_by_tests(products: Products, step: Step) -> Products:
    """A separate verifier gets only the task's artifacts."""
    if step.separate_verifier is None:
        return products
    artifacts = [artifact.path for artifact in step.separate_verifier.artifacts if artifact.service == "main"]
    paths = [path for path in products.paths if any(map(PurePosixPath(path).is_relative_to, artifacts))]
    return replace(products, paths=paths)


def _fault(who: str, grade: Grade, wanted: int) -> str:
    return grade.problem or f"{who} scores {grade.reward:g}, not {wanted}"


def _what_tests_said(grade: Grade) -> str:
    failed = [name for name, result in grade.results.items() if result == "failed"]
    others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
    return (f"; {failed[0]}{others} failed" if failed else "") + _quoted("the tests", grade.output)


def _quoted(speaker: str, output: str) -> str:
    error = find_error_line(output)
    return f"; {speaker} said {error!r}" if error else ""
