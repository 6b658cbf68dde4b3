"""Making tasks from a history's fixes, newest first."""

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
from lorimer.core.records import SkippedTask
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

Describe = Callable[[Fix], Awaitable[str]]

# Going back, a history reaches a point where today's packages no longer run its tests.
_MOST_BROKEN_IN_A_ROW = 20
_SLOWDOWN_ALLOWED = 10
_ROUNDS_AFTER_A_FLAKE = 3
_MOST_ROUNDS = 10
_SHOWN_LINES = 15
_STACK_FRAME = re.compile(r"\s+at ")
_NO_TEST_PASSES = "no test passes after it"
_NO_TEST_TURNS = "no test fails before it and passes after it"
_ONLY_USR = (
    "Without a container, the tests see only the programs in /usr and the packages that were copied, "
    "so write plain `pytest`, with no path or `uv run` before it. "
    "Name a missing Python package with --package, install Node's in the repository with `npm install`, "
    "or use a container with --image or --setup-command."
)


class Miner:
    def __init__(
        self,
        writer: FixTaskWriter,
        sandboxes: Sandboxes,
        drafts: Path,
        longest_seconds: int,
        describe: Describe | None,
        progress: Progress,
    ) -> None:
        """`drafts` is an empty folder on the same file system as the finished tasks."""
        self._writer = writer
        self._sandboxes = sandboxes
        self._drafts = drafts
        self._longest_seconds = longest_seconds
        self._describe = describe
        self._progress = progress
        self._flaky: set[str] = set()
        self._patches: set[bytes] = set()

    async def mine(self, out: Path, most: int | None) -> ImportResult:
        """A task that is in `out` already is counted and left as it is, so the same command resumes."""
        commits = list(iter_fixing_commits(self._writer.history, self._writer.roles))
        if not commits:
            raise InputError(self._why_no_commits())
        wanted = min(most or len(commits), len(commits))
        outcome = ImportResult()
        async with self._sandboxes.running():
            passing = await self._try_test_command()
            self._progress.say(
                f"the newest commit passes {format_count(passing, 'test')}; "
                "code and tests change together in "
                f"{format_count(len(commits), 'commit')}"
            )
            with self._progress.phase("making tasks", "gate", wanted) as advance:
                await self._mine_commits(commits, wanted, out, outcome, advance)
        return outcome

    async def _mine_commits(
        self,
        commits: list[Commit],
        wanted: int,
        out: Path,
        outcome: ImportResult,
        advance: Callable[[], None],
    ) -> None:
        gate = Gate(self._sandboxes, len(commits))
        waiting = iter(commits)
        broken_in_a_row = 0
        while batch := list(
            itertools.islice(waiting, min(os.cpu_count() or 1, wanted - len(outcome.imported)))
        ):
            problems = await gather_or_cancel(self._attempt(commit, out, gate) for commit in batch)
            for commit, problem in zip(batch, problems, strict=True):
                if problem:
                    outcome.refused.append(SkippedTask(name=self._name_of(commit), problems=[problem]))
                    if problem.startswith(_NO_TEST_PASSES):
                        broken_in_a_row += 1
                    elif problem == _NO_TEST_TURNS:  # Its tests do run.
                        broken_in_a_row = 0
                else:
                    outcome.imported.append(self._name_of(commit))
                    broken_in_a_row = 0
                    advance()
            if broken_in_a_row >= _MOST_BROKEN_IN_A_ROW:
                self._progress.warn(
                    f"stopped at {batch[-1].id[:8]}: the tests of commits this old do not run"
                )
                return

    async def _try_test_command(self) -> int:
        """Run the newest commit's tests, so that a wrong command fails at once. Return how many pass."""
        fix = make_empty_fix(self._writer.history)
        folder = self._drafts / "newest"
        self._writer.write_files(fix, folder)
        self._writer.write_terms(fix, folder, "Do nothing.", Grading(self._longest_seconds))
        run = await run_tests(folder, self._sandboxes, with_fix=False)
        if run.passed:
            return len(run.passed)
        lines = [f"no test passes at the newest commit{run.problem and f': {run.problem}'}. The output ends:"]
        said = [line for line in run.output.splitlines() if line.strip() and not _STACK_FRAME.match(line)]
        lines += [f"  {line[:300]}" for line in said[-_SHOWN_LINES:]]
        if not (self._writer.reports or re.search(r"pytest|\{junit\}", self._writer.roles.test_command)):
            lines.append("A runner other than pytest must write JUnit XML to {junit}, or where --junit says.")
        if not self._writer.environment.is_container:
            lines.append(_ONLY_USR)
        raise InputError("\n".join(lines))

    async def _attempt(self, commit: Commit, out: Path, gate: Gate) -> str | None:
        """Make a commit's task, or return why it makes none."""
        name = self._name_of(commit)
        draft = self._drafts / name
        try:
            fix = read_fix(self._writer.history, self._writer.roles, commit)
            is_repeated = fix.patch in self._patches
            self._patches.add(fix.patch)
            if (out / name).exists():
                return None
            if is_repeated:
                return "a later commit makes the same fix"
            await self._draft(fix, draft)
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

    async def _draft(self, fix: Fix, folder: Path) -> None:
        if len(fix.patch) > MAX_PATCH_BYTES:
            raise TaskError(f"its fix is over {MAX_PATCH_BYTES:,} bytes long")
        # The message is free to read, so it is judged before the tests run. The writer is paid only after.
        description = "" if self._describe else describe_from_message(fix)
        self._writer.write_files(fix, folder)
        grading = await self._find_tests(fix, folder)
        if self._describe:
            try:
                description = await self._describe(fix)
            except TaskError as error:
                self._progress.warn(f"{folder.name} takes its commit's message: {error}")
                description = describe_from_message(fix)
        instruction = build_instruction(fix, description, self._writer.repository, grading.fail_to_pass)
        self._writer.write_terms(fix, folder, instruction, grading)

    async def _find_tests(self, fix: Fix, folder: Path) -> Grading:
        """Run the tests twice with the fix and twice without it, and more often once one proves flaky."""

        async def run(seconds: int, with_fix: bool) -> TestRun:
            self._writer.write_terms(fix, folder, "Not written yet.", Grading(seconds))
            result = await run_tests(folder, self._sandboxes, with_fix)
            if result.problem:
                raise TaskError(f"{'after' if with_fix else 'before'} it, {result.problem}")
            return result

        after = await run(self._longest_seconds, with_fix=True)
        if not after.passed:
            raise TaskError(f"{_NO_TEST_PASSES}: {_last_error(after.output)}")
        seconds = min(60 * math.ceil(after.seconds * _SLOWDOWN_ALLOWED / 60), 2 * self._longest_seconds)
        before = await run(seconds, with_fix=False)
        rounds = 1 if drop_doctests_of_fix(after.passed - before.passed, fix) else 0
        done = 0
        while done < min(rounds, _MOST_ROUNDS):
            flaky = after.passed ^ (await run(seconds, with_fix=True)).passed
            flaky |= before.passed ^ (await run(seconds, with_fix=False)).passed
            done += 1
            if flaky - self._flaky:
                rounds = done + _ROUNDS_AFTER_A_FLAKE
            self._flaky |= flaky
        steady = drop_doctests_of_fix(after.passed - self._flaky, fix)
        if not steady - before.passed:
            raise TaskError(_NO_TEST_TURNS)
        return Grading(seconds, sorted(steady - before.passed), sorted(steady & before.passed))

    def _name_of(self, commit: Commit) -> str:
        return f"{make_folder_name(self._writer.repository)}-{commit.id[:8]}"

    def _why_no_commits(self) -> str:
        history = self._writer.history
        remedy = (
            "it is a shallow clone, so type `git fetch --unshallow` there"
            if history.is_shallow
            else "if its tests have unusual names, give them with --test-files"
        )
        return f"no commit of {self._writer.repository} changes both code and tests; {remedy}"


def _last_error(output: str) -> str:
    lines = output.strip().splitlines() or ["it printed nothing"]
    errors = [line for line in lines if re.search(r"Error\b|error:|not found", line)]
    return (errors or lines)[-1].strip()[:200]
