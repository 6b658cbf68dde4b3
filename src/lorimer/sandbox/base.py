"""The sandbox seam."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lorimer.tasks.harbor import Task

# Where a guest finds its programs, its own files and the gateway.
PROGRAMS_MOUNT = "/.harness/programs"
GUEST_HOME = "/.harness/home"
GATEWAY_PORT = 24680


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


@dataclass(frozen=True)
class Guest:
    """A harness that runs inside the sandbox, until it ends or `stop` is set.

    `serve` answers on the one port that it can reach. `memory_mb` comes on top of the task's limit.
    """

    command: str
    env: Mapping[str, str]
    files: Mapping[str, str]
    programs: Path | None
    memory_mb: int
    serve: Callable[[socket.socket], AbstractAsyncContextManager[None]]
    stop: asyncio.Event


class Sandbox(Protocol):
    """One task's environment, used for one episode."""

    async def run(self, command: str, timeout: float) -> CommandResult: ...

    async def host(self, guest: Guest) -> CommandResult:
        """Call it before any command. Every process that the guest started has ended when it returns."""

    async def run_oracle(self) -> CommandResult: ...

    async def verify(self) -> Verdict:
        """Bring in the tests and run them. Call it once, after the agent has ended."""


class Sandboxes(Protocol):
    def open(self, task: Task) -> AbstractAsyncContextManager[Sandbox]:
        """Raises TaskError if the task needs something that this kind of sandbox cannot give."""
