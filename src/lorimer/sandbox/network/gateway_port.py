"""This module serves the one port that a sandbox can always reach.

The port carries a harness's model calls, which go to whatever handler the caller has set, and raw byte
streams to processes in the sandbox, which pipes.py uses.
"""

import asyncio
import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from lorimer.core.http import MAX_BODY_BYTES, hash_key

RAW_PATH = "/raw"
_BACKLOG = 4096


class GatewayPort:
    """A GatewayPort is the HTTP server at a sandbox's `gateway_url`. The pods of a stage share one.

    It passes every request but those for RAW_PATH to `handler`, which rollout/ sets to the gateway's router.
    """

    def __init__(self) -> None:
        self.handler: Handler | None = None
        self.raw_connections = RawConnections()

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        """Answer the connections to a listening socket, until the context ends."""
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_get(f"{RAW_PATH}/{{token}}", self.raw_connections.accept)
        application.router.add_route("*", "/{path:.*}", self._forward)

        runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=_BACKLOG).start()
            yield
        finally:
            await runner.cleanup()

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        if self.handler is None:
            raise web.HTTPNotFound
        return await self.handler(request)


class RawConnections:
    """RawConnections turns HTTP requests from a sandbox into plain byte streams.

    The caller requests RAW_PATH/TOKEN and waits for a newline. From then on, the connection is not HTTP.
    """

    def __init__(self) -> None:
        self._expected: dict[bytes, asyncio.Future[socket.socket]] = {}

    @asynccontextmanager
    async def expect(self) -> AsyncIterator[tuple[str, asyncio.Future[socket.socket]]]:
        """Yield a single-use token, and a future for the connection that presents it.

        The connection is closed when the context ends.
        """
        token = secrets.token_hex(24)
        arrival: asyncio.Future[socket.socket] = asyncio.get_running_loop().create_future()
        self._expected[hash_key(token)] = arrival
        try:
            yield token, arrival
        finally:
            self._expected.pop(hash_key(token), None)
            if arrival.done() and not arrival.cancelled():
                arrival.result().close()

    async def accept(self, request: web.Request) -> web.Response:
        """Hand the request's connection to whoever expects its token."""
        arrival = self._expected.pop(hash_key(request.match_info["token"]), None)
        if arrival is None or arrival.cancelled() or request.transport is None:
            raise web.HTTPNotFound

        # aiohttp has no way to give a connection up, but a copy of its descriptor keeps it open.
        descriptor = os.dup(request.transport.get_extra_info("socket").fileno())
        request.transport.close()
        connection = socket.socket(fileno=descriptor)
        arrival.set_result(connection)
        connection.send(b"\n")
        return web.Response()
