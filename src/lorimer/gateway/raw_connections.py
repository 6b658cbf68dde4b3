"""Plain byte streams from a sandbox, on the gateway's port, which is the one port that a sandbox reaches."""

import asyncio
import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from lorimer.core.http import digest

RAW_PATH = "/raw"


class RawConnections:
    """A caller asks for RAW_PATH/TOKEN and waits for a newline. From then on the connection is not HTTP."""

    def __init__(self) -> None:
        self._expected: dict[bytes, asyncio.Future[socket.socket]] = {}

    @asynccontextmanager
    async def expect(self) -> AsyncIterator[tuple[str, asyncio.Future[socket.socket]]]:
        """Yield a token that works once, and the connection that will bring it. That is closed at the end."""
        token = secrets.token_hex(24)
        arrival: asyncio.Future[socket.socket] = asyncio.get_running_loop().create_future()
        self._expected[digest(token)] = arrival
        try:
            yield token, arrival
        finally:
            self._expected.pop(digest(token), None)
            if arrival.done() and not arrival.cancelled():
                arrival.result().close()

    async def accept(self, request: web.Request) -> web.Response:
        arrival = self._expected.pop(digest(request.match_info["token"]), None)
        if arrival is None or arrival.cancelled() or request.transport is None:
            raise web.HTTPNotFound
        # aiohttp has no way to give a connection up, but a copy of its descriptor keeps it open.
        descriptor = os.dup(request.transport.get_extra_info("socket").fileno())
        request.transport.close()
        connection = socket.socket(fileno=descriptor)
        arrival.set_result(connection)
        connection.send(b"\n")
        return web.Response()
