"""This module defines what each kind of sandbox implements: a `Runtime`, which starts `Environment`s.

episode.py builds the public `Sandbox` from these, and adds what all kinds share.
"""

from contextlib import AbstractAsyncContextManager
from typing import IO, Protocol

from lorimer.sandbox.commands import OutputBuffer
from lorimer.sandbox.network.proxy import Proxy
from lorimer.sandbox.protocol import CommandResult, HarnessRecipe, Sandbox
from lorimer.tasks.harbor.task_file import ServiceCommand
from lorimer.tasks.task import Task


class Environment(Sandbox, Protocol):
    """An Environment is one container with its sidecars: either the agent's, or a separate verifier's."""

    @property
    def proxy(self) -> Proxy | None:
        """The proxy through which it reaches allowed hosts, if it has one."""

    async def execute(self, command: ServiceCommand, output: OutputBuffer) -> CommandResult:
        """Run a command in one of the services, with the task's variables and none of a phase's."""

    async def stop_processes(self) -> None:
        """Kill every process in the main service."""

    async def unpack_at_root(self, preparation: str, archive: IO[bytes]) -> CommandResult:
        """Run the `preparation` script, and then unpack a tar archive at /."""


class Runtime(Protocol):
    """A Runtime is one way to run a task's containers: bubblewrap, Podman or Docker, or pods."""

    async def prepare(self, task: Task) -> None:
        """Fetch or build what the task's container needs in order to start, or raise TaskError."""

    def start(
        self, task: Task, recipe: HarnessRecipe | None = None, is_second: bool = False
    ) -> AbstractAsyncContextManager[Environment]:
        """Start the task's container.

        `is_second` says that the episode already holds another container while it waits for this one.
        """
