"""A sandbox as an agent gets it: surveyed when it is first touched, and again before the tests."""

from pathlib import Path
from typing import Any

from lorimer.errors import InfrastructureError
from lorimer.sandbox.base import CommandResult, Guest, Sandbox, Verdict
from lorimer.sandbox.tampering import survey_script, tampering
from lorimer.tasks.harbor import Step, Task
from lorimer.tasks.tests_text import keeps_processes


class Watched:
    """For one step. `surveys` remembers how each task's sandbox begins."""

    def __init__(self, sandbox: Sandbox, task: Task, step: Step, surveys: dict[Path, str]) -> None:
        self._sandbox, self._task, self._step = sandbox, task, step
        self._surveys = surveys if step is task.steps[0] else {}
        self._script: str | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sandbox, name)

    async def run(self, command: str, timeout: float, output_bytes: int | None = None) -> CommandResult:
        await self._survey()
        return await self._sandbox.run(command, timeout, output_bytes)

    async def host(self, guest: Guest) -> CommandResult:
        await self._survey()
        return await self._sandbox.host(guest)

    async def run_oracle(self) -> CommandResult:
        await self._survey()
        return await self._sandbox.run_oracle()

    async def verify(self) -> Verdict:
        if problem := await self._problem():
            return Verdict(None, problem)
        verdict = await self._sandbox.verify()
        # What is still running could have waited for the tests to begin.
        problem = (
            await self._problem(have_tests_run=True)
            if verdict.reward and keeps_processes(self._task)
            else None
        )
        return Verdict(None, problem) if problem else verdict

    async def _survey(self) -> None:
        self._script = self._script or survey_script(self._step)
        if self._task.folder not in self._surveys:
            if (
                first := await self._sandbox.inspect(self._script)
            ).exit_code and self._step is self._task.steps[0]:
                raise InfrastructureError(f"a sandbox could not be looked at: {first.output[-200:]}")
            self._surveys[self._task.folder] = first.output

    async def _problem(self, have_tests_run: bool = False) -> str | None:
        if self._script is None:
            return None
        if (now := await self._sandbox.inspect(self._script)).exit_code:
            return f"the sandbox no longer works: {now.output.strip()[-200:]}"
        return tampering(self._task, self._step, self._surveys[self._task.folder], now.output, have_tests_run)
