"""A container that is a process of ours."""

import asyncio
from asyncio.subprocess import Process

from lorimer.core.errors import InfrastructureError, TaskError
from lorimer.sandbox.container.shell import LINE_LOST, loop
from lorimer.tasks.task import Phase

_READY = b"lorimer-ready\n"
LOOP = loop(f"exec 3<&0 4>&1 </dev/null >/dev/null 2>&1; echo {_READY.decode().strip()} >&4")
START_SECONDS = 300
_ENGINE_FAILED = 125
_NO_SUCH_COMMAND = (126, 127)


class ProcessLife:
    """Whoever kills it for what ran in it sets `cause` first."""

    def __init__(self, process: Process, program: str) -> None:
        self._process, self._program, self.is_over = process, program, asyncio.Event()
        self.cause: str | InfrastructureError = ""
        self._waiting = asyncio.create_task(process.wait())
        self._waiting.add_done_callback(lambda _: self.is_over.set())

    async def wait_until_ready(self) -> None:
        process = self._process
        assert process.stdout
        try:
            await asyncio.wait_for(process.stdout.readuntil(_READY), START_SECONDS)
        except asyncio.IncompleteReadError as ended:
            said = ended.partial.decode(errors="replace").strip()[-300:]
            if await process.wait() in _NO_SUCH_COMMAND and "bash" in said:
                raise TaskError(f"its image did not start; it needs /bin/bash ({said})") from None
            if "unable to find user" in said:
                raise TaskError(f"its image did not start: {said}") from None
            raise InfrastructureError(f"{self._program} did not start a container: {said}") from None
        except (TimeoutError, asyncio.LimitOverrunError):
            raise InfrastructureError(f"{self._program} did not start a container in time") from None

    async def connect(self, role: str, phase: Phase) -> None:
        """Its network is fixed when it starts."""

    def wreck(self) -> str:
        """One that runs but does not answer has been jammed from inside."""
        if isinstance(self.cause, InfrastructureError):
            raise self.cause
        code = self._process.returncode
        if not self.cause and code is not None and (code < 0 or code in (LINE_LOST, _ENGINE_FAILED)):
            raise InfrastructureError("a sandbox's container stopped answering")
        return self.cause or ("it no longer answers" if code is None else f"exit code {code}")
