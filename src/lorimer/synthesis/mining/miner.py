"""This module makes a task from each commit that fixes something, newest first."""

import itertools
import math
import os
import re
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path

from lorimer.core.concurrency import gather_or_cancel
from lorimer.core.errors import InputError, TaskError
from lorimer.core.progress import Progress
from lorimer.core.records.tasks import SkippedTask
from lorimer.core.wording import format_count
from lorimer.sandbox.protocol import Sandboxes
from lorimer.synthesis.gate.check import Gate
from lorimer.synthesis.mining.running_tests import TestRun, drop_doctests_of_fix, run_tests
from lorimer.tasks.importers.git.fixes import Fix, iter_fixing_commits, make_empty_fix, read_fix
from lorimer.tasks.importers.git.history import Commit
from lorimer.tasks.importers.git.instruction import build_instruction, describe_from_message
from lorimer.tasks.importers.git.task import FixTaskWriter, Grading
from lorimer.tasks.importers.importing import ImportResult, make_folder_name
from lorimer.tasks.importers.shell_scripts import MAX_PATCH_BYTES

# This function returns the text that describes a fix in its task's instruction.
Describe = Callable[[Fix], Awaitable[str]]

# Going back, a history reaches a point where today's packages no longer run its tests.
_MAX_BROKEN_IN_A_ROW = 20
# A task's tests may take this many times as long as they took with the fix.
_TIMEOUT_FACTOR = 10
_REPEATS_AFTER_A_FLAKE = 3
_MAX_REPEATS = 10
_MAX_SHOWN_LINES = 15
_STACK_FRAME = re.compile(r"\s+at ")
_NO_TEST_PASSES = "no test passes after it"
_NO_FAIL_TO_PASS = "no test fails before it and passes after it"
_ADVICE_WITHOUT_CONTAINER = (
    "Without a container, the tests see only the programs in /usr and the packages that were copied, "
    "so write plain `pytest`, with no path or `uv run` before it. "
    "Name a missing Python package with --package, install Node's in the repository with `npm install`, "
    "or use a container with --image or --setup-command."
)


class Miner:
    """A miner turns the commits of one repository into tasks that have passed the gate.

    `drafts` is an empty folder on the same file system as the finished tasks. Without `describe`, a task's
    instruction is made from its commit's message.
    """

    def __init__(
        self,
        writer: FixTaskWriter,
        sandboxes: Sandboxes,
        drafts: Path,
        max_test_seconds: int,
        describe: Describe | None,
        progress: Progress,
    ) -> None:
        self._writer = writer
        self._sandboxes = sandboxes
        self._drafts = drafts
        self._max_test_seconds = max_test_seconds
        self._describe = describe
        self._progress = progress
        self._flaky_tests: set[str] = set()
        self._seen_patches: set[bytes] = set()

    async def mine(self, out: Path, max_tasks: int | None) -> ImportResult:
        """Write tasks into `out` until there are `max_tasks`, or the history runs out.

        A task that is already in `out` is counted and left as it is, so the same command resumes.
        """
        commits = list(iter_fixing_commits(self._writer.history, self._writer.roles))
        if not commits:
            raise InputError(self._explain_no_commits())
        target = min(max_tasks or len(commits), len(commits))

        async with self._sandboxes.running():
            passing = await self._check_test_command()
            self._progress.say(
                f"the newest commit passes {format_count(passing, 'test')}; "
                f"code and tests change together in {format_count(len(commits), 'commit')}"
            )
            with self._progress.phase("making tasks", "gate", target) as advance:
                return await self._mine_commits(commits, target, out, advance)

    async def _mine_commits(
        self, commits: list[Commit], target: int, out: Path, advance: Callable[[], None]
    ) -> ImportResult:
        result = ImportResult()
        gate = Gate(self._sandboxes, len(commits))
        remaining = iter(commits)
        broken_in_a_row = 0
        while True:
            batch_size = min(os.cpu_count() or 1, target - len(result.imported))
            batch = list(itertools.islice(remaining, batch_size))
            if not batch:
                return result

            problems = await gather_or_cancel(self._make_task(commit, out, gate) for commit in batch)
            for commit, problem in zip(batch, problems, strict=True):
                name = self._format_task_name(commit)
                if not problem:
                    result.imported.append(name)
                    broken_in_a_row = 0
                    advance()
                    continue
                result.refused.append(SkippedTask(name=name, problems=[problem]))
                if problem.startswith(_NO_TEST_PASSES):
                    broken_in_a_row += 1
                elif problem == _NO_FAIL_TO_PASS:  # This commit's tests do run.
                    broken_in_a_row = 0

            if broken_in_a_row >= _MAX_BROKEN_IN_A_ROW:
                self._progress.warn(
                    f"stopped at {batch[-1].id[:8]}: the tests of commits this old do not run"
                )
                return result

    async def _check_test_command(self) -> int:
        """Run the newest commit's tests, so that a wrong command fails at once. Return how many pass."""
        fix = make_empty_fix(self._writer.history)
        folder = self._drafts / "newest"
        self._writer.write_files(fix, folder)
        self._writer.write_terms(fix, folder, "Do nothing.", Grading(self._max_test_seconds))
        run = await run_tests(folder, self._sandboxes, with_fix=False)
        if not run.passed:
            raise InputError(self._explain_no_passing_tests(run))
        return len(run.passed)

    async def _make_task(self, commit: Commit, out: Path, gate: Gate) -> str | None:
        """Make a commit's task and return None, or return why the commit makes no task."""
        name = self._format_task_name(commit)
        draft = self._drafts / name
        try:
            fix = read_fix(self._writer.history, self._writer.roles, commit)
            is_repeated = fix.patch in self._seen_patches
            self._seen_patches.add(fix.patch)
            if (out / name).exists():
                return None
            if is_repeated:
                return "a later commit makes the same fix"

            await self._write_draft(fix, draft)
            result = await gate.check(name, draft)
            if not result.ok:
                return "; ".join(result.problems)
            out.mkdir(exist_ok=True)
            draft.rename(out / name)
            return None
        except TaskError as error:
            return str(error)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    async def _write_draft(self, fix: Fix, folder: Path) -> None:
        if len(fix.patch) > MAX_PATCH_BYTES:
            raise TaskError(f"its fix is over {MAX_PATCH_BYTES:,} bytes long")
        # A commit's message costs nothing to read, so a poor one is refused before the tests run.
        # A model's description costs tokens, so it is asked for only after they have run.
        description = "" if self._describe else describe_from_message(fix)
        self._writer.write_files(fix, folder)
        grading = await self._classify_tests(fix, folder)
        if self._describe:
            try:
                description = await self._describe(fix)
            except TaskError as error:
                self._progress.warn(f"{folder.name} takes its commit's message: {error}")
                description = describe_from_message(fix)

        instruction = build_instruction(fix, description, self._writer.repository, grading.fail_to_pass)
        self._writer.write_terms(fix, folder, instruction, grading)

    async def _classify_tests(self, fix: Fix, folder: Path) -> Grading:
        """Find the tests that the fix makes pass, and those that pass both before and after it.

        The tests run twice with the fix and twice without it, and more often once one proves flaky.
        """
        after = await self._run_tests(fix, folder, self._max_test_seconds, with_fix=True)
        if not after.passed:
            raise TaskError(f"{_NO_TEST_PASSES}: {_find_last_error(after.output)}")
        minutes = math.ceil(after.seconds * _TIMEOUT_FACTOR / 60)
        seconds = min(60 * minutes, 2 * self._max_test_seconds)
        before = await self._run_tests(fix, folder, seconds, with_fix=False)

        is_promising = bool(drop_doctests_of_fix(after.passed - before.passed, fix))
        repeats_wanted = 1 if is_promising else 0
        repeats_done = 0
        while repeats_done < min(repeats_wanted, _MAX_REPEATS):
            after_again = await self._run_tests(fix, folder, seconds, with_fix=True)
            before_again = await self._run_tests(fix, folder, seconds, with_fix=False)
            repeats_done += 1
            flaky = (after.passed ^ after_again.passed) | (before.passed ^ before_again.passed)
            if flaky - self._flaky_tests:
                repeats_wanted = repeats_done + _REPEATS_AFTER_A_FLAKE
            self._flaky_tests |= flaky

        reliable = drop_doctests_of_fix(after.passed - self._flaky_tests, fix)
        fail_to_pass = sorted(reliable - before.passed)
        pass_to_pass = sorted(reliable & before.passed)
        if not fail_to_pass:
            raise TaskError(_NO_FAIL_TO_PASS)
        return Grading(seconds, fail_to_pass, pass_to_pass)

    async def _run_tests(self, fix: Fix, folder: Path, seconds: int, with_fix: bool) -> TestRun:
        self._writer.write_terms(fix, folder, "Not written yet.", Grading(seconds))
        run = await run_tests(folder, self._sandboxes, with_fix)
        if run.problem:
            moment = "after" if with_fix else "before"
            raise TaskError(f"{moment} it, {run.problem}")
        return run

    def _format_task_name(self, commit: Commit) -> str:
        return f"{make_folder_name(self._writer.repository)}-{commit.id[:8]}"

    def _explain_no_commits(self) -> str:
        if self._writer.history.is_shallow:
            remedy = "it is a shallow clone, so type `git fetch --unshallow` there"
        else:
            remedy = "if its tests have unusual names, give them with --test-files"
        return f"no commit of {self._writer.repository} changes both code and tests; {remedy}"

    def _explain_no_passing_tests(self, run: TestRun) -> str:
        cause = f": {run.problem}" if run.problem else ""
        lines = [f"no test passes at the newest commit{cause}. The output ends:"]
        output = [line for line in run.output.splitlines() if line.strip() and not _STACK_FRAME.match(line)]
        lines += [f"  {line[:300]}" for line in output[-_MAX_SHOWN_LINES:]]

        has_report = self._writer.reports or re.search(r"pytest|\{junit\}", self._writer.roles.test_command)
        if not has_report:
            lines.append("A runner other than pytest must write JUnit XML to {junit}, or where --junit says.")
        if not self._writer.environment.is_container:
            lines.append(_ADVICE_WITHOUT_CONTAINER)
        return "\n".join(lines)


def _find_last_error(output: str) -> str:
    """Return the last line that looks like an error, or else the last line."""
    lines = output.strip().splitlines() or ["it printed nothing"]
    errors = [line for line in lines if re.search(r"Error\b|error:|not found", line)]
    return (errors or lines)[-1].strip()[:200]
