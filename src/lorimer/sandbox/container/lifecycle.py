"""This module tells when a container has ended, and whether the agent or the infrastructure ended it.

That difference decides an episode's fate: the agent's doing is scored, and the infrastructure's is retried.
"""

import asyncio
from asyncio.subprocess import Process
from typing import Literal, Protocol

from lorimer.core.errors import InfrastructureError, TaskError
from lorimer.sandbox.container.shell import DISCONNECTED_EXIT_CODE, build_shell_loop
from lorimer.tasks.task import Phase

START_SECONDS = 300
_READY = "lorimer-ready"
# This is the shell loop of a local container, which is connected through its standard input and output.
STDIO_SHELL_LOOP = build_shell_loop(f"exec 3<&0 4>&1 </dev/null >/dev/null 2>&1; echo {_READY} >&4")

# These are exit codes of Podman and Docker.
_PROGRAM_FAILED = 125
_NO_SUCH_COMMAND = (126, 127)


class Lifecycle(Protocol):
    """A Lifecycle is the view of a running container from outside: as a local process, or as a pod."""

    has_ended: asyncio.Event

    def explain_end(self) -> str:
        """Say how what ran in the container ended it. Raise InfrastructureError if something else did."""

    async def switch_network(self, role: Literal["agent", "verifier"], phase: Phase) -> None:
        """Give the container the network that this phase is allowed, where that can change."""


class ProcessLifecycle:
    """A ProcessLifecycle follows a container that `program` runs as a child of this process.

    Whoever kills the container for exceeding a limit sets `kill_reason` first.
    """

    def __init__(self, process: Process, program: str) -> None:
        self.has_ended = asyncio.Event()
        self.kill_reason: str | InfrastructureError = ""
        self._process = process
        self._program = program
        self._waiting = asyncio.create_task(process.wait())
        self._waiting.add_done_callback(lambda _: self.has_ended.set())

    async def wait_until_ready(self) -> None:
        """Wait until the shell loop runs. Raise TaskError if the image is why it does not."""
        process = self._process
        assert process.stdout
        try:
            await asyncio.wait_for(process.stdout.readuntil(f"{_READY}\n".encode()), START_SECONDS)
        except asyncio.IncompleteReadError as error:
            output = error.partial.decode(errors="replace").strip()[-300:]
            exit_code = await process.wait()
            if exit_code in _NO_SUCH_COMMAND and "bash" in output:
                raise TaskError(f"its image did not start; it needs /bin/bash ({output})") from None
            if "unable to find user" in output:
                raise TaskError(f"its image did not start: {output}") from None
            raise InfrastructureError(f"{self._program} did not start a container: {output}") from None
        except (TimeoutError, asyncio.LimitOverrunError):
            raise InfrastructureError(f"{self._program} did not start a container in time") from None

    async def switch_network(self, role: str, phase: Phase) -> None:
        """Do nothing, since a local container's network is fixed when it starts."""

    def explain_end(self) -> str:
        if isinstance(self.kill_reason, InfrastructureError):
            raise self.kill_reason
        if self.kill_reason:
            return self.kill_reason

        exit_code = self._process.returncode
        if exit_code is None:
            # A container that runs but does not answer has been jammed from inside.
            return "it no longer answers"
        if exit_code < 0 or exit_code in (DISCONNECTED_EXIT_CODE, _PROGRAM_FAILED):
            raise InfrastructureError("a sandbox's container stopped answering")
        return f"exit code {exit_code}"
