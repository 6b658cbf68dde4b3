"""The sandbox seam."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from lorimer.tasks.harbor import Task


@dataclass(frozen=True)
class CommandResult:
    output: str
    exit_code: int
    seconds: float = 0.0


@dataclass(frozen=True)
class Verdict:
    """`reward` is None when the tests gave none; `problem` then says why."""

    reward: float | None
    problem: str = ""
    output: str = ""


class Sandbox(Protocol):
    """One task's environment, used for one episode."""

    async def run(self, command: str, timeout: float) -> CommandResult: ...

    async def run_oracle(self) -> CommandResult: ...

    async def verify(self) -> Verdict:
        """Bring in the tests and run them. Call it once, after the agent has ended."""


class Sandboxes(Protocol):
    def open(self, task: Task) -> AbstractAsyncContextManager[Sandbox]:
        """Raises TaskError if the task needs something that this kind of sandbox cannot give."""
