"""This module defines what the rest of Lorimer sees of a sandbox: `Sandboxes` opens a `Sandbox` per episode.

Both protocols are public, through `lorimer.seams`. The package knows nothing of the gateway or of harnesses.
It sees a recipe only as a `HarnessRecipe`, and the gateway only as the handler of a `GatewayPort`.
"""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from lorimer.tasks.task import Step, Task

if TYPE_CHECKING:
    from lorimer.sandbox.network.gateway_port import GatewayPort

# Where a black-box harness finds its own files, its programs and the gateway, inside any sandbox.
HARNESS_HOME = "/.harness/home"
PROGRAMS_MOUNT = "/.harness/programs"
GATEWAY_PORT = 24680
# A harness gets this many processes on top of the task's: the limit counts threads, and it starts many.
HARNESS_THREADS = 64 + 8 * (os.cpu_count() or 1)


@dataclass(frozen=True)
class CommandResult:
    """A CommandResult holds how a command ended, and its standard output and error together."""

    output: str
    exit_code: int
    seconds: float = 0.0


@dataclass(frozen=True)
class Verdict:
    """A Verdict is the outcome of one run of a task's tests."""

    reward: float | None
    """The reward, or None if the tests gave none."""
    problem: str = ""
    """Why the tests gave no reward."""
    output: str = ""
    """What the tests printed."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """The named numbers in a reward.json."""
    logs: Mapping[str, str] = field(default_factory=dict)
    """The reward files and test reports in /logs/verifier, by file name."""


class HarnessPrograms(Protocol):
    """HarnessPrograms says where the programs of a black-box harness come from: packages or an image."""

    @property
    def packages(self) -> Sequence[str]: ...

    @property
    def image(self) -> str | None: ...

    @property
    def path(self) -> str:
        """The folder that holds the programs inside their image."""

    @property
    def digest(self) -> str:
        """A hash of the packages, which tags the image that Lorimer builds from them."""


class HarnessRecipe(Protocol):
    """A HarnessRecipe is the part of a recipe that a sandbox needs before it starts."""

    @property
    def memory_mb(self) -> int:
        """The memory that the harness gets on top of the task's limit."""

    @property
    def install(self) -> HarnessPrograms: ...

    def install_programs(self) -> Path | None:
        """Return the host's folder to mount at PROGRAMS_MOUNT, or None if the harness has no programs."""


@dataclass(frozen=True)
class HarnessProcess:
    """A HarnessProcess describes a harness that runs inside the sandbox, until it ends or `stop` is set."""

    command: str
    env: Mapping[str, str]
    files: Mapping[str, str]
    """The text files to write into HARNESS_HOME, by relative path."""
    programs: Path | None
    """The host's folder to mount at PROGRAMS_MOUNT."""
    memory_mb: int
    """The memory that it gets on top of the task's limit."""
    on_exit: Callable[[], None]
    """This is called the moment that the process has ended."""
    stop: asyncio.Event
    on_start: Callable[[], None] | None = None
    """If this is given, the process runs in the background.

    Once it has been called, the sandbox accepts commands, and the process and its children outlive them.
    Only `stop` is sure to end a background process, and its output may be lost.
    """


class Sandbox(Protocol):
    """A Sandbox is one task's environment, used for one episode."""

    @property
    def switchboard(self) -> "GatewayPort":
        """The port at `gateway_url`, to which a black-box episode attaches the gateway's HTTP handler."""

    @property
    def gateway_url(self) -> str:
        """The address of the gateway as seen from inside. A harness can always reach it."""

    async def turn_to(self, step: Step) -> CommandResult:
        """Move to a step: remove the previous step's tests, and copy in this step's files.

        A sandbox opens at the task's first step.
        """

    async def run(self, command: str, timeout: float, output_bytes: int | None = None) -> CommandResult:
        """Run one of the agent's shell commands, and keep `output_bytes` of its output."""

    async def host(self, harness: HarnessProcess, /) -> CommandResult:
        """Run a harness inside the sandbox, and return when it has ended."""

    async def run_oracle(self) -> CommandResult:
        """Run the current step's oracle, in the agent's place."""

    async def inspect(self, script: str) -> CommandResult:
        """Run one of Lorimer's own scripts in the agent's working folder, with the tests' PATH."""

    async def verify(self) -> Verdict:
        """Copy in the tests and run them. Call this after the agent has ended.

        If the last step has a separate verifier, this closes the agent's container. Only `verify` may then
        be called again.
        """


class Sandboxes(Protocol):
    """Sandboxes opens a `Sandbox` for each episode and each check of a task."""

    @property
    def is_online(self) -> bool:
        """Whether a task that allows network access gets any."""

    def caveats(self, task: Task) -> list[str]:
        """Return a warning for each thing that the task asks for and will run without."""

    def running(self) -> AbstractAsyncContextManager[None]:
        """Return a context to enter once, around every `open`. Leaving it removes all that is left."""

    def open(self, task: Task, recipe: HarnessRecipe | None = None) -> AbstractAsyncContextManager[Sandbox]:
        """Open a sandbox for the task, with the programs and the memory that the recipe's harness needs.

        Raises TaskError if the task needs something that these sandboxes cannot provide.
        """
