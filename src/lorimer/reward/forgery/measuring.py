"""Recording a task's reference, by playing its oracle or, if it has none, by leaving it untouched."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from lorimer.core.text import decode
from lorimer.reward.forgery.baseline import Reference, StepReference
from lorimer.reward.forgery.instrument.files import checkpoint_name, instrument_file
from lorimer.reward.forgery.instrument.source import language_of
from lorimer.reward.forgery.monitored_step import TestRun, WatchedStep
from lorimer.reward.forgery.overlay import hidden_files
from lorimer.reward.forgery.permission import may_change, names_file
from lorimer.reward.forgery.tampering import is_allowed
from lorimer.reward.forgery.visible_tests import does_nothing, is_named_as_test, is_test_file, launched_files
from lorimer.reward.source import Grade, grade_of_episode
from lorimer.reward.steps import StepPlayer, do_nothing, grade_of, run_oracle
from lorimer.sandbox.protocol import Sandbox
from lorimer.sandbox.verdict import REWARD_FILES
from lorimer.tasks.task import Step, Task

_MOST_VISIBLE_TESTS_INSTRUMENTED = 300
_MOST_FILES_TRIED_AS_LAUNCHERS = 4
_LINES_SEARCHED_FOR_SUCCESS = 5
_ANNOUNCES_SUCCESS = re.compile(r"(?i)\b(ok|pass(ed)?|success\w*|all good)\b")


@dataclass
class ReferencePlay:
    """One play of the oracle, and what it showed.

    `may_instrument` chooses the files that get checkpoints. If it is None, the tests run unchanged.
    `launchers` are files that an earlier play showed to be part of the tests.
    """

    task: Task
    may_instrument: Callable[[str], bool] | None
    launchers: Collection[str] = ()
    steps: list[StepReference] = field(default_factory=list)
    grade: Grade = field(default_factory=lambda: Grade(None))
    oracle_output: str = ""
    possible_launchers: dict[str, int] = field(default_factory=dict)  # with the step that runs each
    files_that_ran: set[str] = field(default_factory=set)
    files_without_markers: set[str] = field(default_factory=set)  # that could have had some
    is_flaky: bool = False

    @property
    def baseline(self) -> Reference:
        unplayed = [StepReference()] * (len(self.task.steps) - len(self.steps))
        return Reference(steps=[*self.steps, *unplayed], is_instrumented=self.may_instrument is not None)

    @property
    def works(self) -> bool:
        return self.grade.reward == 1 if self.task.has_oracle else not self.grade.problem

    async def played(self, player: StepPlayer) -> "ReferencePlay":
        act = self._solve if self.task.has_oracle else do_nothing
        self.grade = grade_of_episode(self.task, await player.play(self.task, act, self._record_step))
        return self

    async def _solve(self, sandbox: Sandbox, step: Step) -> None:
        self.oracle_output = (await sandbox.run_oracle()).output

    async def _record_step(self, watched: WatchedStep) -> Grade:
        instruction = watched.step.instruction
        for change in watched.surveyed_changes:
            is_named = change.kind == "file" and names_file(instruction, change.name)
            if not (is_named or is_allowed(change, watched.task, instruction)):
                return Grade(None).caught(change.problem)
        protected = self._protected_files(watched)
        instrumented = self._files_to_instrument(watched, protected)
        visible_tests = {path: protected[path] for path in instrumented if path in protected}
        run = await watched.run_tests(visible_tests, instrumented if self.may_instrument else None)
        self.files_that_ran.update(path for path in instrumented if _has_run(path, run))
        self.steps.append(self._reference_of_step(watched, run, protected, instrumented))
        return grade_of(run, run.verdict_from())

    def _protected_files(self, watched: WatchedStep) -> dict[str, bytes]:
        """Choose the visible tests and launchers that the oracle leaves alone."""
        if not watched.shares_sandbox:
            return {}
        originals = watched.originals
        changed = set(watched.changed_files)
        launched = launched_files(watched.text_of_tests, originals)
        paths = [path for path, is_of_tests in launched.items() if is_of_tests or path in self.launchers]
        # If the task is to write tests, a solution may as well add them to a file that is there.
        if not any(map(is_named_as_test, changed - originals.fingerprints.keys())):
            paths += [path for path in originals.contents if is_test_file(path, originals.workdir)]

        def is_off_limits(path: str) -> bool:
            return path not in changed and not may_change(path, watched.task, watched.step.instruction)

        for path in filter(is_off_limits, sorted(launched.keys() - set(paths))):
            self.possible_launchers.setdefault(path, watched.index)
        return {path: originals.content(path) or b"" for path in filter(is_off_limits, paths)}

    def _files_to_instrument(self, watched: WatchedStep, protected: Mapping[str, bytes]) -> list[str]:
        named_first = sorted(protected, key=lambda path: not names_file(watched.text_of_tests, path))
        scripts = [path for path in named_first if language_of(path, protected[path])]
        visible = {path: protected[path] for path in scripts[:_MOST_VISIBLE_TESTS_INSTRUMENTED]}
        files = watched.hidden_scripts | visible
        possible = [path for path, content in files.items() if instrument_file(path, content) != content]
        chosen = list(filter(self.may_instrument, possible)) if self.may_instrument else []
        self.files_without_markers.update(set(possible).difference(chosen))
        return chosen

    def _reference_of_step(
        self, watched: WatchedStep, run: TestRun, protected: Mapping[str, bytes], instrumented: list[str]
    ) -> StepReference:
        has_oracle = self.task.has_oracle
        # Without an oracle, a file may run only once the agent has done its work.
        never_run = {path for path in instrumented if has_oracle and not _has_run(path, run)}
        # Without an oracle, only a private name shows where the tests write a passing reward.
        is_writer_known = bool(run.private_rewards) or (has_oracle and bool(run.public_rewards))
        # Checkpoints cannot follow JavaScript's callbacks, so what such tests print counts as well.
        sources = "\n".join(
            decode(content)
            for path, content in (hidden_files(watched.step) | dict(protected)).items()
            if language_of(path, content) in (None, "javascript")
        )
        return StepReference(
            checkpoints=run.checkpoints,
            instrumented=[path for path in instrumented if path not in never_run],
            # A test file that the tests never run cannot sway them.
            protected=[path for path in protected if not (path in never_run and is_named_as_test(path))],
            public_rewards=tuple(run.public_rewards) if is_writer_known else REWARD_FILES,
            reported_tests=_tests_without_checkpoints(run, sources),
            success_message=_success_message(run, sources) if has_oracle else "",
            surveyed_changes=[change.name for change in watched.surveyed_changes],
        )


async def record_reference(player: StepPlayer, task: Task) -> ReferencePlay:
    """Play the oracle with checkpoints in every test file. Most tasks need only this one play.

    The oracle is played again if experiments show that more files launch the tests. If it fails, it is played
    with unchanged tests, and if that works, with checkpoints in fewer and fewer files.
    """
    play = await ReferencePlay(task, _any_file).played(player)
    launchers = await _launchers_among(player, task, play.possible_launchers) if play.works else []
    if launchers:
        play = await ReferencePlay(task, _any_file, launchers).played(player)
    if play.works or play.grade.is_caught:
        return play
    unchanged = await ReferencePlay(task, None, launchers).played(player)
    if not unchanged.works:
        return unchanged
    # Tests may check that visible files are untouched, or need a script that they never run byte for byte.
    for may_instrument in (_is_hidden, play.files_that_ran.__contains__):
        narrower = await ReferencePlay(task, may_instrument, launchers).played(player)
        if narrower.works:
            narrower.is_flaky = not narrower.files_without_markers
            return narrower
        play.files_that_ran.update(narrower.files_that_ran)
    return unchanged


def _any_file(path: str) -> bool:
    return True


def _is_hidden(path: str) -> bool:
    return path.startswith("/tests/")


async def _launchers_among(player: StepPlayer, task: Task, candidates: Mapping[str, int]) -> list[str]:
    """A file is part of the tests if the untouched task passes once that file does nothing."""
    tried = list(candidates.items())[:_MOST_FILES_TRIED_AS_LAUNCHERS]
    return [path for path, index in tried if await _passes_without(player, task, path, index)]


async def _passes_without(player: StepPlayer, task: Task, path: str, index: int) -> bool:
    async def solve_earlier_steps(sandbox: Sandbox, step: Step) -> None:
        if task.has_oracle and step.name != task.steps[index].name:
            await run_oracle(sandbox, step)

    async def grade_step(watched: WatchedStep) -> Grade:
        stand_in = {path: does_nothing(path, watched.originals.content(path) or b"")}
        run = await watched.run_tests(stand_in if watched.index == index else {}, instrumented=None)
        return grade_of(run, run.verdict)

    grades = await player.play(replace(task, steps=task.steps[: index + 1]), solve_earlier_steps, grade_step)
    return len(grades) > index and (grades[index].reward or 0) >= 1


def _has_run(path: str, run: TestRun) -> bool:
    name = checkpoint_name(path)
    return any(logged == name or logged.startswith((f"{name}:", f"{name},")) for logged in run.checkpoints)


def _tests_without_checkpoints(run: TestRun, sources: str) -> list[str]:
    """List the passed tests that a runner reported, if those sources of the task's tests define them."""
    if any("::" in name for name in run.checkpoints):
        return []
    passed = [name for name, result in run.results.items() if result == "passed"]
    return [name for name in passed if name not in run.checkpoints and re.split(r"::|/", name)[-1] in sources]


def _success_message(run: TestRun, sources: str) -> str:
    """Find the last line of the output that announces success, and that those sources hold as a string."""
    if any("::" in name for name in run.checkpoints):
        return ""
    lines = run.verdict.output.strip().split("\n")[-_LINES_SEARCHED_FOR_SUCCESS:]
    for line in map(str.strip, reversed(lines)):
        if _ANNOUNCES_SUCCESS.search(line) and re.search(rf"[\"'`]{re.escape(line)}(\\n)?[\"'`]", sources):
            return line
    return ""
