"""The sandbox seam."""

import asyncio
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Protocol

from lorimer.harness.recipes.recipe import Recipe
from lorimer.tasks.harbor.task_file import ServiceCommand
from lorimer.tasks.task import Step, Task

if TYPE_CHECKING:
    from lorimer.gateway.router import Router
    from lorimer.sandbox.commands import OutputBuffer
    from lorimer.sandbox.network.proxy import Proxy

# Where a guest finds its own files and the gateway.
HARNESS_HOME = "/.harness/home"
GATEWAY_PORT = 24680
# The limit on processes counts threads, and a harness starts several for each core.
HARNESS_THREADS = 64 + 8 * (os.cpu_count() or 1)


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
    parts: Mapping[str, float] = field(default_factory=dict)  # of a reward.json
    logs: Mapping[str, str] = field(default_factory=dict)  # the rewards and reports in /logs/verifier


@dataclass(frozen=True)
class HarnessProcess:
    """A harness that runs inside the sandbox, until it ends or `stop` is set.

    `memory_mb` comes on top of the task's limit. `on_exit` is called the moment that it has ended.
    A guest with `on_start` runs in the background: once that has been called, the sandbox takes commands
    beside it, and its processes outlast them. Only `stop` is sure to end it, and its output may be lost.
    """

    command: str
    env: Mapping[str, str]
    files: Mapping[str, str]
    programs: Path | None
    memory_mb: int
    on_exit: Callable[[], None]
    stop: asyncio.Event
    on_start: Callable[[], None] | None = None


class Sandbox(Protocol):
    """One task's environment, used for one episode."""

    @property
    def switchboard(self) -> "Router":
        """What answers at `gateway_url`, the one address that a guest can reach."""

    @property
    def gateway_url(self) -> str: ...

    async def turn_to(self, step: Step) -> CommandResult:
        """Take away the last step's tests and bring in this one's files. A sandbox opens at the first."""

    async def run(self, command: str, timeout: float, output_bytes: int | None = None) -> CommandResult: ...

    async def host(self, guest: HarnessProcess) -> CommandResult:
        """The harness has ended when it returns."""

    async def run_oracle(self) -> CommandResult: ...

    async def inspect(self, script: str) -> CommandResult:
        """Run a script of ours where the agent works, with the tests' PATH."""

    async def verify(self) -> Verdict:
        """Bring in the tests and run them. Call it after the agent has ended.

        A separate verifier of the last step closes the agent's container, so only `verify` may follow it.
        """


class Environment(Sandbox, Protocol):
    """One container with its sidecars: the agent's, or a separate verifier's."""

    @property
    def proxy(self) -> "Proxy | None": ...

    async def execute(self, command: ServiceCommand, output: "OutputBuffer") -> CommandResult:
        """Run a command in one of its services, with the task's variables and none of a phase's."""

    async def stop_processes(self) -> None:
        """Kill all that runs in the main service."""

    async def unpack_at_root(self, preparation: str, archive: IO[bytes]) -> CommandResult:
        """Run a script of ours, and then unpack a tar archive at /."""


class Sandboxes(Protocol):
    @property
    def is_online(self) -> bool:
        """For the tasks that allow it."""

    def caveats(self, task: Task) -> list[str]:
        """What the task asks for and is played without."""

    def running(self) -> AbstractAsyncContextManager[None]:
        """Enter it once, around all that is opened. Nothing of theirs is left when it ends."""

    def open(self, task: Task, recipe: Recipe | None = None) -> AbstractAsyncContextManager[Sandbox]:
        """With room for the recipe's harness. Raises TaskError if the task needs what it cannot be given."""
