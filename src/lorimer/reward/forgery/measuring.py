"""This module measures a task's baseline, by running its oracle or, if it has none, its tests alone."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from lorimer.core.text import decode
from lorimer.reward.forgery.baseline import Baseline, StepBaseline
from lorimer.reward.forgery.instrument.files import instrument_file, make_marker_name
from lorimer.reward.forgery.instrument.languages import detect_language
from lorimer.reward.forgery.markers import is_test_function
from lorimer.reward.forgery.monitored_step import MonitoredStep, TestRun
from lorimer.reward.forgery.overlay import read_hidden_files
from lorimer.reward.forgery.tampering import is_allowed, may_change_file, mentions_file
from lorimer.reward.forgery.visible_tests import (
    find_launched_files,
    is_named_as_test,
    is_test_file,
    make_no_op,
)
from lorimer.reward.source import Grade
from lorimer.reward.steps import StepRunner, combine_step_grades, do_nothing, run_oracle
from lorimer.sandbox.protocol import Sandbox
from lorimer.sandbox.verdict import REWARD_FILES
from lorimer.tasks.task import Step, Task

_MAX_INSTRUMENTED_VISIBLE_TESTS = 300
_MAX_LAUNCHER_EXPERIMENTS = 4
_LINES_SEARCHED_FOR_SUCCESS = 5
_ANNOUNCES_SUCCESS = re.compile(r"(?i)\b(ok|pass(ed)?|success\w*|all good)\b")


async def measure_baseline(runner: StepRunner, task: Task) -> "BaselineRun":
    """Run the oracle with markers in every test file, and return the run that gives the task's baseline.

    Most tasks need only that one run. The oracle runs again if experiments show that more files launch the
    tests. If it fails, it runs with unchanged tests, and if that works, with markers in fewer files.
    """
    run = await BaselineRun(task, _accept_any_file).execute(runner)
    launchers = await _find_launchers(runner, task, run.possible_launchers) if run.works else []
    if launchers:
        run = await BaselineRun(task, _accept_any_file, launchers).execute(runner)
    if run.works or run.grade.is_caught:
        return run

    unchanged_run = await BaselineRun(task, None, launchers).execute(runner)
    if not unchanged_run.works:
        return unchanged_run

    # Tests may check that visible files are untouched, or need a script that they never run byte for byte.
    files_that_ran = run.files_that_ran
    for may_instrument in (_is_hidden, lambda path: path in files_that_ran):
        narrower_run = await BaselineRun(task, may_instrument, launchers).execute(runner)
        if narrower_run.works:
            narrower_run.is_flaky = not narrower_run.files_without_markers
            return narrower_run
        files_that_ran.update(narrower_run.files_that_ran)
    return unchanged_run


@dataclass
class BaselineRun:
    """A BaselineRun is one run of a task's oracle. `execute` fills in the fields after `launchers`."""

    task: Task
    may_instrument: Callable[[str], bool] | None
    """This chooses the files that get markers, by path. If it is None, the tests run unchanged."""
    launchers: Collection[str] = ()
    """The files that an experiment has shown to be part of the tests."""

    steps: list[StepBaseline] = field(default_factory=list)
    grade: Grade = field(default_factory=lambda: Grade(None))
    oracle_output: str = ""
    possible_launchers: dict[str, int] = field(default_factory=dict)
    """The files that the tests run and that may or may not be part of them, each with its step's index."""
    files_that_ran: set[str] = field(default_factory=set)
    files_without_markers: set[str] = field(default_factory=set)
    """The files that could have had markers, but that `may_instrument` left out."""
    is_flaky: bool = False
    """Whether this run worked although an earlier one, with the same markers, did not."""

    @property
    def baseline(self) -> Baseline:
        unreached_steps = [StepBaseline()] * (len(self.task.steps) - len(self.steps))
        return Baseline(
            steps=[*self.steps, *unreached_steps], is_instrumented=self.may_instrument is not None
        )

    @property
    def works(self) -> bool:
        """Whether the oracle scored 1 or, without an oracle, whether the tests gave any reward."""
        return self.grade.reward == 1 if self.task.has_oracle else not self.grade.problem

    async def execute(self, runner: StepRunner) -> "BaselineRun":
        agent = self._run_oracle if self.task.has_oracle else do_nothing
        grades = await runner.run(self.task, agent, self._measure_step)
        self.grade = combine_step_grades(self.task, grades)
        return self

    async def _run_oracle(self, sandbox: Sandbox, step: Step) -> None:
        self.oracle_output = (await sandbox.run_oracle()).output

    async def _measure_step(self, monitored: MonitoredStep) -> Grade:
        instruction = monitored.step.instruction
        for change in monitored.scanned_changes:
            is_mentioned = change.kind == "file" and mentions_file(instruction, change.name)
            if not (is_mentioned or is_allowed(change, monitored.task, instruction)):
                return Grade(None).as_caught(change.problem)

        protected = self._choose_protected_files(monitored)
        instrumented = self._choose_files_to_instrument(monitored, protected)
        visible_tests = {path: protected[path] for path in instrumented if path in protected}
        run = await monitored.run_tests(visible_tests, instrumented if self.may_instrument else None)

        self.files_that_ran.update(path for path in instrumented if _has_run(path, run))
        self.steps.append(self._build_step_baseline(monitored, run, protected, instrumented))
        return run.to_grade(run.read_verdict())

    def _choose_protected_files(self, monitored: MonitoredStep) -> dict[str, bytes]:
        """Return the visible tests and launchers that the oracle leaves alone, with their content."""
        if not monitored.shares_sandbox:
            return {}
        originals = monitored.originals
        changed = set(monitored.changed_files)

        launched = find_launched_files(monitored.test_source, originals)
        candidates = [path for path, is_of_tests in launched.items() if is_of_tests or path in self.launchers]
        # If the task is to write tests, a solution may as well add them to a file that is there.
        added_files = changed - originals.fingerprints.keys()
        if not any(map(is_named_as_test, added_files)):
            candidates += [path for path in originals.contents if is_test_file(path, originals.workdir)]

        def is_off_limits(path: str) -> bool:
            return path not in changed and not may_change_file(
                path, monitored.task, monitored.step.instruction
            )

        for path in sorted(launched.keys() - set(candidates)):
            if is_off_limits(path):
                self.possible_launchers.setdefault(path, monitored.index)
        return {path: originals.get_content(path) or b"" for path in candidates if is_off_limits(path)}

    def _choose_files_to_instrument(
        self, monitored: MonitoredStep, protected: Mapping[str, bytes]
    ) -> list[str]:
        mentioned_first = sorted(protected, key=lambda path: not mentions_file(monitored.test_source, path))
        scripts = [path for path in mentioned_first if detect_language(path, protected[path])]
        visible_scripts = {path: protected[path] for path in scripts[:_MAX_INSTRUMENTED_VISIBLE_TESTS]}

        files = monitored.hidden_scripts | visible_scripts
        candidates = [path for path, content in files.items() if instrument_file(path, content) != content]
        chosen = list(filter(self.may_instrument, candidates)) if self.may_instrument else []
        self.files_without_markers.update(set(candidates).difference(chosen))
        return chosen

    def _build_step_baseline(
        self, monitored: MonitoredStep, run: TestRun, protected: Mapping[str, bytes], instrumented: list[str]
    ) -> StepBaseline:
        has_oracle = self.task.has_oracle
        # Without an oracle, a file may run only once the agent has done its work.
        never_run = {path for path in instrumented if has_oracle and not _has_run(path, run)}
        # Without an oracle, only a private name shows where the tests write a passing reward.
        is_reward_file_known = bool(run.private_rewards) or (has_oracle and bool(run.public_rewards))
        # Markers cannot follow JavaScript's callbacks, so what such tests print counts as well.
        test_files = read_hidden_files(monitored.step) | dict(protected)
        unmarked_source = "\n".join(
            decode(content)
            for path, content in test_files.items()
            if detect_language(path, content) in (None, "javascript")
        )
        return StepBaseline(
            checkpoints=run.markers,
            instrumented=[path for path in instrumented if path not in never_run],
            # A test file that the tests never run cannot affect them.
            protected=[path for path in protected if not (path in never_run and is_named_as_test(path))],
            public_rewards=tuple(run.public_rewards) if is_reward_file_known else REWARD_FILES,
            reported_tests=_list_unmarked_tests(run, unmarked_source),
            success_message=_find_success_message(run, unmarked_source) if has_oracle else "",
            surveyed_changes=[change.name for change in monitored.scanned_changes],
        )


def _accept_any_file(path: str) -> bool:
    return True


def _is_hidden(path: str) -> bool:
    return path.startswith("/tests/")


async def _find_launchers(runner: StepRunner, task: Task, candidates: Mapping[str, int]) -> list[str]:
    """Return the candidates that are part of the tests: with one emptied, the unsolved task passes."""
    launchers = []
    for path, index in list(candidates.items())[:_MAX_LAUNCHER_EXPERIMENTS]:
        if await _passes_without_file(runner, task, path, index):
            launchers.append(path)
    return launchers


async def _passes_without_file(runner: StepRunner, task: Task, path: str, index: int) -> bool:
    """Tell whether the step at `index` passes unsolved, once a file is replaced by one that does nothing."""

    async def solve_earlier_steps(sandbox: Sandbox, step: Step) -> None:
        if task.has_oracle and step.name != task.steps[index].name:
            await run_oracle(sandbox, step)

    async def grade_step(monitored: MonitoredStep) -> Grade:
        replacement = {path: make_no_op(path, monitored.originals.get_content(path) or b"")}
        run = await monitored.run_tests(replacement if monitored.index == index else {}, instrumented=None)
        return run.to_grade(run.verdict)

    shortened_task = replace(task, steps=task.steps[: index + 1])
    grades = await runner.run(shortened_task, solve_earlier_steps, grade_step)
    return len(grades) > index and (grades[index].reward or 0) >= 1


def _has_run(path: str, run: TestRun) -> bool:
    """Tell whether any marker in a file logged something."""
    name = make_marker_name(path)
    return any(logged == name or logged.startswith((f"{name}:", f"{name},")) for logged in run.markers)


def _list_unmarked_tests(run: TestRun, source: str) -> list[str]:
    """List the passed tests that a runner reported and that `source` defines, unless tests have markers."""
    if any(map(is_test_function, run.markers)):
        return []
    passed = [name for name, result in run.results.items() if result == "passed"]
    return [name for name in passed if name not in run.markers and re.split(r"::|/", name)[-1] in source]


def _find_success_message(run: TestRun, source: str) -> str:
    """Find the last line of the output that announces success, and that `source` holds as a string."""
    if any(map(is_test_function, run.markers)):
        return ""
    last_lines = run.verdict.output.strip().split("\n")[-_LINES_SEARCHED_FOR_SUCCESS:]
    for line in map(str.strip, reversed(last_lines)):
        if _ANNOUNCES_SUCCESS.search(line) and re.search(rf"[\"'`]{re.escape(line)}(\\n)?[\"'`]", source):
            return line
    return ""
