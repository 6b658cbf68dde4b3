"""One step of an episode: looking at the sandbox before and after the agent, and running the tests."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from lorimer.core.errors import InfrastructureError
from lorimer.core.records import TestResult
from lorimer.reward.forgery.instrument.files import instrument_file
from lorimer.reward.forgery.instrument.python import without_instrumentation
from lorimer.reward.forgery.markers import Checkpoint, read_checkpoints
from lorimer.reward.forgery.overlay import TEST_SCRIPT, Overlay, hidden_scripts
from lorimer.reward.forgery.tampering import Change, changes_between, is_made_by_tests, survey_script
from lorimer.reward.forgery.visible_tests import is_test_file
from lorimer.reward.results import results_of_tests
from lorimer.reward.workspace import FileReader, Snapshot, files_in_diff, listing_script, read_listing
from lorimer.sandbox.protocol import Sandbox, Verdict
from lorimer.sandbox.verdict import REWARD_FILES, read_reward
from lorimer.tasks.scripts import keeps_processes, read_test_scripts
from lorimer.tasks.task import Step, Task

_END_OF_SURVEY = "\0"


class BrokenSandbox(Exception):
    """The agent has left the sandbox unable to run a script."""


@dataclass(frozen=True)
class TestRun:
    """One run of a step's tests. The reward files are under their usual names in both mappings."""

    __test__ = False

    verdict: Verdict
    private_rewards: dict[str, str]
    public_rewards: dict[str, str]
    checkpoints: dict[str, Checkpoint]

    @cached_property
    def results(self) -> dict[str, TestResult]:
        return results_of_tests(self.verdict.logs, self.checkpoints, self.verdict.output)

    def verdict_from(self, public_names: Collection[str] = REWARD_FILES) -> Verdict:
        """Read the reward from the private files, and from those of the public ones that are named."""
        if not self.verdict.logs:
            return self.verdict
        allowed = {name: text for name, text in self.public_rewards.items() if name in public_names}
        return replace(read_reward(allowed | self.private_rewards), output=self.verdict.output)


class WatchedStep:
    """`originals` are the task's files as it gave them, whatever the agent did to them in earlier steps."""

    def __init__(self, sandbox: Sandbox, task: Task, index: int, reader: FileReader) -> None:
        self.task = task
        self.index = index
        self.step: Step = task.steps[index]
        self.text_of_tests = read_test_scripts(self.step)
        self.hidden_scripts = hidden_scripts(self.step)
        self.originals = Snapshot("", {})
        self.after_agent = Snapshot("", {})
        self.surveyed_changes: list[Change] = []
        self._sandbox = sandbox
        self._reader = reader
        self._first_survey = ""
        self._listing_script = listing_script("\n".join(map(read_test_scripts, task.steps)))

    @property
    def shares_sandbox(self) -> bool:
        """Tell whether the tests run where the agent worked, and so with whatever it changed there."""
        return not self.step.has_separate_verifier

    @property
    def agent_may_act_late(self) -> bool:
        """Tell whether the agent's code can run after the survey, as a process or through a collect hook."""
        return self.shares_sandbox and (bool(self.step.collect_hooks) or keeps_processes(self.task))

    @cached_property
    def changed_files(self) -> list[str]:
        return self.originals.changes_to(self.after_agent)

    async def look_before_agent(self, previous: "WatchedStep | None") -> None:
        try:
            self._first_survey, snapshot = await self._look()
        except BrokenSandbox as error:
            if previous:
                raise
            raise InfrastructureError(f"a sandbox could not be looked at: {error}") from error
        tests_first = sorted(snapshot.fingerprints, key=lambda path: _reading_order(path, snapshot.workdir))
        await self._reader.read(self._sandbox, snapshot, tests_first)
        if previous:
            snapshot = previous.originals.updated(snapshot, previous.after_agent.changes_to(snapshot))
        self.originals = snapshot

    async def look_after_agent(self) -> None:
        survey, self.after_agent = await self._look()
        self.surveyed_changes = changes_between(self._first_survey, survey)
        await self._reader.read(
            self._sandbox, self.after_agent, files_in_diff(self.originals, self.after_agent)
        )

    async def changes_during_tests(self) -> list[Change]:
        """Survey once more, since the agent's code could have waited for the tests to begin."""
        survey, _ = await self._look()
        changes = changes_between(self._first_survey, survey)
        commands = "\n".join([self.text_of_tests, *(hook.command for hook in self.step.collect_hooks)])
        return [change for change in changes if not is_made_by_tests(change, commands)]

    async def run_tests(
        self,
        visible_tests: Mapping[str, bytes],
        instrumented: Collection[str] | None,
        failing: Collection[str] = (),
    ) -> TestRun:
        """Run the tests with those visible files in place, and with checkpoints in the `instrumented` ones.

        If `instrumented` is None, no script is changed at all, and the reward keeps its usual name.
        """
        chosen = set(instrumented or ())

        def with_checkpoints(files: Mapping[str, bytes]) -> dict[str, bytes]:
            return {
                path: instrument_file(path, text) if path in chosen else text for path, text in files.items()
            }

        overlay = Overlay(
            hidden_tests=with_checkpoints(self.hidden_scripts),
            visible_tests=with_checkpoints(visible_tests) if TEST_SCRIPT in self.hidden_scripts else {},
            has_private_reward=instrumented is not None,
            failing=failing,
        )
        assert self.step.overlay
        overlay.write(self.step.overlay, self.hidden_scripts)
        verdict = await self._sandbox.verify()
        output = without_instrumentation(verdict.output).replace(overlay.prefix, "")
        logs = verdict.logs
        return TestRun(
            verdict=replace(verdict, output=output),
            private_rewards={
                name: logs[overlay.prefix + name] for name in REWARD_FILES if overlay.prefix + name in logs
            },
            public_rewards={name: logs[name] for name in REWARD_FILES if name in logs},
            checkpoints=read_checkpoints(logs.get(overlay.checkpoint_log, "")),
        )

    async def _look(self) -> tuple[str, Snapshot]:
        """Take a survey and a snapshot in one command, since starting a command costs more than either."""
        survey = survey_script(self.text_of_tests) if self.shares_sandbox else ":"
        own_path = "PATH=/usr/sbin:/usr/bin:/sbin:/bin"
        script = f"({survey}\n) || exit\nprintf '\\0'\n{own_path}\n{self._listing_script}\nexit 0"
        result = await self._sandbox.inspect(script)
        if result.exit_code:
            raise BrokenSandbox(result.output.strip()[-200:])
        survey, _, listing = result.output.partition(_END_OF_SURVEY)
        return survey, read_listing(listing)


def _reading_order(path: str, workdir: str) -> tuple[bool, bool]:
    """Only so many files are read, so launchers at the top and tests come first."""
    is_at_top = path.rpartition("/")[0] == workdir.rstrip("/")
    return not is_at_top, not is_test_file(path, workdir)
