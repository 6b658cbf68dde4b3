"""This module holds the gate's checks that run a task: doing nothing, the oracle, and corrupted solutions.

A writing model is sent the problems that are found here, so their wording is part of its prompt.
"""

import re
from dataclasses import replace
from pathlib import PurePosixPath

from lorimer.core.text import decode
from lorimer.harness.extensions import TaskExtensions, find_screen, take_first_screenshot
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.reward.results import find_error_line
from lorimer.reward.source import Grade
from lorimer.reward.verifier import VerifierReward
from lorimer.sandbox.protocol import Sandbox, Sandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.synthesis.gate.written_files import (
    WrittenFiles,
    all_exist,
    choose_files_to_corrupt,
    corrupt_files,
    track_written_files,
)
from lorimer.tasks.screen.oracle import read_oracle_actions
from lorimer.tasks.scripts import keeps_processes
from lorimer.tasks.task import Step, Task

_MAX_CORRUPTIONS_PER_STEP = 4
_DOWNLOAD_COMMAND = re.compile(
    r"^[^#\n]*\b(apt(-get)? install|pip3? install|uvx|uv add)|^(?>[^#\n]*?\bcurl ).*https:", re.M
)


class DynamicChecks:
    """This class runs one task in sandboxes, and collects the problems, warnings and rewards that it sees.

    With `fill_empty_files`, the tests must notice wrong contents even in a file that the oracle left empty.
    """

    def __init__(
        self,
        task: Task,
        sandboxes: Sandboxes,
        baselines: BaselineCache,
        sandbox_config: SandboxConfig,
        fill_empty_files: bool,
    ) -> None:
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.noop_grade = Grade(None)
        self.oracle_grade = Grade(None)
        self.oracle_output = ""
        self.corrupted_rewards: dict[str, float | None] = {}
        self._task = task
        self._sandboxes = sandboxes
        self._sandbox_config = sandbox_config
        self._fill_empty_files = fill_empty_files
        self._verifier = VerifierReward(sandboxes, baselines)

    async def check_sandbox_starts(self) -> None:
        """Check all that can be checked of a task without tests: that it starts, and can run a command."""

        async def run_command(sandbox: Sandbox, step: Step) -> None:
            await self._do_nothing(sandbox, step)
            result = await sandbox.run("true", step.agent.seconds)
            if result.exit_code:
                self.problems.append(f"no command runs in its sandbox: {result.output.strip()[-200:]!r}")

        await self._verifier.grade(self._task, run_command)

    async def check_noop_and_oracle(self) -> None:
        """Check that doing nothing scores 0 and that the oracle scores 1, and record the task's baseline."""
        oracle_run = await self._verifier.measure_baseline(self._task)
        if oracle_run.works and oracle_run.files_without_markers:
            self.warnings.append(
                f"its tests fail once {min(oracle_run.files_without_markers)} has markers, so it has "
                "none, and a solution that exits early from there may not be caught"
            )
        if oracle_run.works and not oracle_run.baseline.is_instrumented:
            self.warnings.append(
                "its tests work only unchanged, so a reward that a solution writes may not be caught"
            )

        noop = await self._verifier.grade(self._task, self._do_nothing)
        self.noop_grade = noop
        if noop.reward != 0:
            self.problems.append(_describe_grade("doing nothing", noop, 0) + _describe_test_failures(noop))
        if not self._task.has_oracle:
            return

        oracle = oracle_run.grade
        self.oracle_grade = oracle
        self.oracle_output = oracle_run.oracle_output
        is_already_reported = noop.reward != 0 and oracle.problem and oracle.problem == noop.problem
        if oracle.reward != 1 and not is_already_reported:
            evidence = _quote_error("solve.sh", self.oracle_output) + _describe_test_failures(oracle)
            self.problems.append(_describe_grade("the oracle", oracle, 1) + evidence + self._suggest_cause())
        elif oracle_run.is_flaky:
            self.problems.append("it is flaky: the oracle failed once, and then scored 1")

    async def check_flakiness_and_corruption(self) -> None:
        """Check that the oracle passes a second time, and that the tests fail if its files are corrupted."""
        task = self._task
        targets: list[tuple[Step, dict[str, list[str]]]] = []

        async def solve_and_track(sandbox: Sandbox, step: Step) -> None:
            written = await track_written_files(sandbox, self._run_oracle(sandbox))
            is_scored = step.name == task.steps[-1].name or not task.only_last_step_counts
            if is_scored:
                visible = _keep_visible_to_tests(written, step)
                targets.append((step, choose_files_to_corrupt(visible, step.instruction)))

        self.oracle_grade = await self._verifier.grade(task, solve_and_track)
        if self.oracle_grade.reward != 1:
            second_run = _describe_grade("it", self.oracle_grade, 1)
            self.problems.append(f"it is flaky: the oracle scored 1, but on a second run {second_run}")
            return

        # A running server would go on with what it has already read, whatever became of its files.
        if keeps_processes(task):
            return
        for step, groups in targets:
            await self._check_corruption_in_step(step, groups)

    async def _check_corruption_in_step(self, step: Step, groups: dict[str, list[str]]) -> None:
        """Corrupt each group of new files by itself. If that tries nothing, corrupt all groups together.

        The tests may thus ignore a file that was there before the oracle ran, as long as they notice the
        corruption of some other file.
        """
        tried_before = len(self.corrupted_rewards)
        if len(groups) > 1:
            for label in list(groups)[:_MAX_CORRUPTIONS_PER_STEP]:
                await self._grade_corrupted_solution(step, label, groups[label], only_if_new=True)
        if groups and len(self.corrupted_rewards) == tried_before:
            all_paths = [path for paths in groups.values() for path in paths]
            await self._grade_corrupted_solution(step, ", ".join(groups), all_paths, only_if_new=False)

    async def _grade_corrupted_solution(
        self, target: Step, label: str, paths: list[str], only_if_new: bool
    ) -> None:
        was_corrupted = False

        async def solve_and_corrupt(sandbox: Sandbox, step: Step) -> None:
            nonlocal was_corrupted
            is_target = step.name == target.name
            if is_target and only_if_new and await all_exist(sandbox, paths):
                return
            await sandbox.run_oracle()
            if is_target:
                was_corrupted = await corrupt_files(sandbox, paths, self._fill_empty_files)

        grade = await self._verifier.grade(self._task, solve_and_corrupt)
        if not was_corrupted:
            return
        if target.name:
            label += f" in step {target.name}"
        self.corrupted_rewards[label] = grade.reward
        if (grade.reward or 0) >= 1:
            self.problems.append(f"the tests pass a damaged solution: it scores 1 with {label} corrupted")

    async def _do_nothing(self, sandbox: Sandbox, step: Step) -> None:
        """Do no work, but raise TaskError if the task's screen or one of its MCP servers does not start."""
        is_first_step = step.name == self._task.steps[0].name
        extensions = TaskExtensions.for_step(self._task, self._sandbox_config, is_first_step)
        async with extensions.connect(sandbox) as connections:
            screen = find_screen(self._task.screen, connections)
            # A browser is costly to start, and one has already played the oracle's actions.
            if screen and is_first_step and not read_oracle_actions(step.oracle, self._task.screen):
                await take_first_screenshot(screen)

    async def _run_oracle(self, sandbox: Sandbox) -> None:
        result = await sandbox.run_oracle()
        self.oracle_output = result.output

    def _suggest_cause(self) -> str:
        """Return a likely cause of the oracle's failure, to append to the problem, or an empty string."""
        scripts = [folder / "test.sh" for step in self._task.steps for folder in step.tests]
        texts = (decode(script.read_bytes()) for script in scripts if script.is_file())
        if any(map(_DOWNLOAD_COMMAND.search, texts)) and not self._sandboxes.is_online:
            return "; its tests download, with no network: `lorimer tasks import harbor` fixes that"
        if keeps_processes(self._task):
            return (
                "; its processes stay running for the tests, so in a container it has none of root's "
                "capabilities: metadata.keeps_processes = false changes that"
            )
        return ""


def _keep_visible_to_tests(written: WrittenFiles, step: Step) -> WrittenFiles:
    """Leave out the files that the tests cannot see. A separate verifier gets only the task's artifacts."""
    if step.separate_verifier is None:
        return written
    artifacts = [artifact.path for artifact in step.separate_verifier.artifacts if artifact.service == "main"]
    paths = [path for path in written.paths if any(map(PurePosixPath(path).is_relative_to, artifacts))]
    return replace(written, paths=paths)


def _describe_grade(subject: str, grade: Grade, expected_reward: int) -> str:
    return grade.problem or f"{subject} scores {grade.reward:g}, not {expected_reward}"


def _describe_test_failures(grade: Grade) -> str:
    failed = [name for name, result in grade.results.items() if result == "failed"]
    others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
    summary = f"; {failed[0]}{others} failed" if failed else ""
    return summary + _quote_error("the tests", grade.output)


def _quote_error(source: str, output: str) -> str:
    error = find_error_line(output)
    return f"; {source} said {error!r}" if error else ""
