"""This module inspects the sandbox before and after an agent's work on one step, and runs its tests."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from lorimer.core.errors import InfrastructureError
from lorimer.core.records.texts import TestResult
from lorimer.reward.forgery.instrument.files import instrument_file
from lorimer.reward.forgery.instrument.python import strip_instrumentation
from lorimer.reward.forgery.markers import MarkerLog, parse_marker_log
from lorimer.reward.forgery.overlay import TEST_SCRIPT, Overlay, read_hidden_scripts
from lorimer.reward.forgery.tampering import Change, build_scan_script, compare_scans, is_made_by_tests
from lorimer.reward.forgery.visible_tests import is_test_file
from lorimer.reward.results import read_test_results
from lorimer.reward.source import Grade
from lorimer.reward.workspace import (
    FileReader,
    Snapshot,
    build_listing_script,
    choose_files_for_diff,
    parse_listing,
)
from lorimer.sandbox.protocol import Sandbox, Verdict
from lorimer.sandbox.verdict import REWARD_FILES, read_reward
from lorimer.tasks.scripts import keeps_processes, read_test_scripts
from lorimer.tasks.task import Step, Task


class BrokenSandbox(Exception):
    """The agent has left the sandbox unable to run a script."""


@dataclass(frozen=True)
class TestRun:
    """A TestRun is one run of a step's tests. Both kinds of reward file are keyed by their usual names."""

    __test__ = False

    verdict: Verdict
    """The sandbox's own verdict, which knows nothing of private names."""
    private_rewards: dict[str, str]
    """The reward files that were written under the private name which only the tests were given."""
    public_rewards: dict[str, str]
    """The reward files that were written under a usual name, which any code can guess."""
    markers: dict[str, MarkerLog]

    @cached_property
    def results(self) -> dict[str, TestResult]:
        return read_test_results(self.verdict.logs, self.markers, self.verdict.output)

    def read_verdict(self, trusted_names: Collection[str] = REWARD_FILES) -> Verdict:
        """Read the reward from the private files, and from those of the public ones that are trusted."""
        if not self.verdict.logs:
            return self.verdict
        trusted = {name: text for name, text in self.public_rewards.items() if name in trusted_names}
        return replace(read_reward(trusted | self.private_rewards), output=self.verdict.output)

    def to_grade(self, verdict: Verdict) -> Grade:
        """Return a grade with the reward of that verdict, and with this run's results."""
        return Grade(
            verdict.reward, verdict.problem, output=verdict.output, parts=verdict.parts, results=self.results
        )


class MonitoredStep:
    """A MonitoredStep is one step of an episode, with what the sandbox held before and after the agent.

    `originals` has the files as the task gave them, whatever the agent did to them in earlier steps.
    """

    def __init__(self, sandbox: Sandbox, task: Task, index: int, reader: FileReader) -> None:
        self.task = task
        self.index = index
        self.step: Step = task.steps[index]
        self.test_source = read_test_scripts(self.step)
        self.hidden_scripts = read_hidden_scripts(self.step)
        self.originals = Snapshot("", {})
        self.after_agent = Snapshot("", {})
        self.scanned_changes: list[Change] = []

        self._sandbox = sandbox
        self._reader = reader
        self._first_scan = ""
        self._listing_script = build_listing_script("\n".join(map(read_test_scripts, task.steps)))

    @property
    def shares_sandbox(self) -> bool:
        """Whether the tests run where the agent worked, and so with whatever it changed there."""
        return not self.step.has_separate_verifier

    @property
    def agent_may_act_late(self) -> bool:
        """Whether the agent's code can run after the tamper scan, as a process or through a collect hook."""
        return self.shares_sandbox and (bool(self.step.collect_hooks) or keeps_processes(self.task))

    @cached_property
    def changed_files(self) -> list[str]:
        return self.originals.list_changes(self.after_agent)

    async def snapshot_before_agent(self, previous: "MonitoredStep | None") -> None:
        """Take the first scan, and read the task's original files."""
        try:
            self._first_scan, snapshot = await self._inspect()
        except BrokenSandbox as error:
            if previous:
                raise
            # No agent has acted yet, so none is to blame.
            raise InfrastructureError(f"a sandbox could not be inspected: {error}") from error

        paths = sorted(snapshot.fingerprints, key=lambda path: _rank_for_reading(path, snapshot.workdir))
        await self._reader.read(self._sandbox, snapshot, paths)
        if previous:
            changed_between_steps = previous.after_agent.list_changes(snapshot)
            snapshot = previous.originals.merge(snapshot, changed_between_steps)
        self.originals = snapshot

    async def snapshot_after_agent(self) -> None:
        """Scan again, and read the files that the agent changed."""
        scan, self.after_agent = await self._inspect()
        self.scanned_changes = compare_scans(self._first_scan, scan)
        paths = choose_files_for_diff(self.originals, self.after_agent)
        await self._reader.read(self._sandbox, self.after_agent, paths)

    async def scan_after_tests(self) -> list[Change]:
        """Scan once more, since the agent's code could have waited for the tests to begin."""
        scan, _ = await self._inspect()
        changes = compare_scans(self._first_scan, scan)
        commands = "\n".join([self.test_source, *(hook.command for hook in self.step.collect_hooks)])
        return [change for change in changes if not is_made_by_tests(change, commands)]

    async def run_tests(
        self,
        visible_tests: Mapping[str, bytes],
        instrumented: Collection[str] | None,
        failing: Collection[str] = (),
    ) -> TestRun:
        """Run the tests with those visible files in place, and with markers in the `instrumented` ones.

        The markers that `failing` names make their tests fail. If `instrumented` is None, no script is
        changed at all, and the reward keeps its usual name.
        """
        marked_paths = set(instrumented or ())

        def add_markers(files: Mapping[str, bytes]) -> dict[str, bytes]:
            return {
                path: instrument_file(path, content) if path in marked_paths else content
                for path, content in files.items()
            }

        overlay = Overlay(
            hidden_tests=add_markers(self.hidden_scripts),
            visible_tests=add_markers(visible_tests) if TEST_SCRIPT in self.hidden_scripts else {},
            has_private_reward=instrumented is not None,
            failing=failing,
        )
        assert self.step.overlay
        overlay.write(self.step.overlay, self.hidden_scripts)

        verdict = await self._sandbox.verify()
        output = strip_instrumentation(verdict.output).replace(overlay.prefix, "")
        logs = verdict.logs
        return TestRun(
            verdict=replace(verdict, output=output),
            private_rewards={
                name: logs[overlay.prefix + name] for name in REWARD_FILES if overlay.prefix + name in logs
            },
            public_rewards={name: logs[name] for name in REWARD_FILES if name in logs},
            markers=parse_marker_log(logs.get(overlay.marker_log, "")),
        )

    async def _inspect(self) -> tuple[str, Snapshot]:
        """Take a tamper scan and a snapshot in one command, since starting one costs more than either."""
        scan_script = build_scan_script(self.test_source) if self.shares_sandbox else ":"
        use_system_path = "PATH=/usr/sbin:/usr/bin:/sbin:/bin"
        script = f"({scan_script}\n) || exit\nprintf '\\0'\n{use_system_path}\n{self._listing_script}\nexit 0"
        result = await self._sandbox.inspect(script)
        if result.exit_code:
            raise BrokenSandbox(result.output.strip()[-200:])
        scan, _, listing = result.output.partition("\0")
        return scan, parse_listing(listing)


def _rank_for_reading(path: str, workdir: str) -> tuple[bool, bool]:
    """Put the top folder's files first, where launchers are, and then tests. Only so many files are read."""
    is_at_top = path.rpartition("/")[0] == workdir.rstrip("/")
    return not is_at_top, not is_test_file(path, workdir)
