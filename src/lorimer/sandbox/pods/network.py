"""A rollout pod calls its stage, so commands do not pass through the API server."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from lorimer.sandbox.container.shell import Shell, loop

SHELL_PORT = 24681
CALL_SECONDS = 60
_CALL = f"""
until exec 3<>"/dev/tcp/$1/$2"; do ((SECONDS < {CALL_SECONDS})) && sleep 1 || exit 2; done
exec 4>&3
printf '%s\\n' "$3" >&4
unset "${{!KUBERNETES_@}}"
"""


class Door:
    """Where pods call. Each has a token that works once."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._awaited: dict[bytes, asyncio.Future[Shell]] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        server = await asyncio.start_server(self._greet, self._address, SHELL_PORT, backlog=4096)
        try:
            yield
        finally:
            server.close()

    @asynccontextmanager
    async def expect(self) -> AsyncIterator[tuple[list[str], asyncio.Future[Shell]]]:
        """Yields the command for a pod, and the shell that it will bring."""
        token = secrets.token_hex(24)
        arrival = self._awaited[token.encode()] = asyncio.get_running_loop().create_future()
        try:
            yield ["/bin/bash", "-c", loop(_CALL), "bash", self._address, str(SHELL_PORT), token], arrival
        finally:
            self._awaited.pop(token.encode(), None)
            if arrival.done():
                arrival.result().hang_up()

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        token = b""
        with suppress(TimeoutError, OSError, ValueError):
            token = (await asyncio.wait_for(reader.readline(), CALL_SECONDS)).strip()
        if arrival := self._awaited.pop(token, None):
            arrival.set_result(Shell(reader, writer))
        else:
            writer.transport.abort()
