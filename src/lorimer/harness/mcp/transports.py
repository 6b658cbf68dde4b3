"""This module carries MCP's three transports (stdio, SSE and streamable HTTP) into a sandbox.

The client runs on this machine, but a task's command runs only in its sandbox, and a task's URL is opened
only from there.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from shlex import join
from typing import Any

import anyio
import httpx2
from mcp.client import Transport
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter
from pydantic import ValidationError

from lorimer.core.concurrency import task_group
from lorimer.gateway.apis.parsing import BadRequest, Fields
from lorimer.sandbox.network.pipes import PipedProcess, ProcessLauncher
from lorimer.tasks.harbor.task_file import McpServer

_READ_BYTES = 1 << 16
# The agent may be able to answer in a server's place, and must not fill this machine's memory.
_MAX_BYTES_PER_CONNECTION = 256 << 20
# The mcp package's own limit is 1 MiB, and a longer event ends the session. This limit matches stdio's.
_MAX_BYTES_PER_EVENT = 16 << 20
_POLL_SECONDS = 0.25


class TransportFactory:
    """A factory opens transports to one server, and remembers what might explain a failure."""

    def __init__(self, server: McpServer, launcher: ProcessLauncher) -> None:
        self._server = server
        self._launcher = launcher
        self._process: PipedProcess | None = None
        self._connection_error = ""

    def open(self) -> Transport:
        return self._open_stdio() if self._server.transport == "stdio" else self._open_http()

    async def read_diagnostics(self) -> str:
        """Return what a stdio server last wrote to its standard error, or why a port does not answer."""
        return await self._process.last_errors() if self._process else self._connection_error

    @asynccontextmanager
    async def _open_stdio(self) -> AsyncIterator[Any]:
        """Start the server in the sandbox, and yield the pair of streams that the client reads and writes."""
        to_client, read_stream = anyio.create_memory_object_stream[SessionMessage | Exception]()
        write_stream, from_client = anyio.create_memory_object_stream[SessionMessage]()

        async def forward_from_server(process: PipedProcess) -> None:
            # A ValueError is a line over the reader's limit.
            with to_client, suppress(OSError, ValueError, anyio.BrokenResourceError):
                async for line in process.reader:
                    message = _parse_message(line)
                    if message:
                        await to_client.send(message)

        async def forward_to_server(process: PipedProcess) -> None:
            with from_client:
                async for outgoing in from_client:
                    line = outgoing.message.model_dump_json(by_alias=True, exclude_unset=True)
                    if not process.writer.is_closing():
                        process.writer.write(f"{line}\n".encode())

        command = join([str(self._server.command), *self._server.args])
        async with self._launcher.process(f"exec {command}") as process, anyio.create_task_group() as group:
            self._process = process
            group.start_soon(forward_from_server, process)
            group.start_soon(forward_to_server, process)
            with read_stream, write_stream:
                yield read_stream, write_stream
            group.cancel_scope.cancel()

    @asynccontextmanager
    async def _open_http(self) -> AsyncIterator[Any]:
        """Forward the server's port out of the sandbox, and yield the client's streams over it."""
        url = httpx2.URL(str(self._server.url))
        default_port = 443 if url.scheme == "https" else 80
        port = url.port or default_port
        await self._wait_for_port(url.host, port)
        async with _forward_port(self._launcher, url.host, port) as socket_path:

            def make_http_client(*_: object, **__: object) -> httpx2.AsyncClient:
                # Whatever a request's URL, it goes to this socket. Each call has its own time limit.
                transport = httpx2.AsyncHTTPTransport(uds=str(socket_path))
                headers = self._server.headers
                return httpx2.AsyncClient(transport=transport, headers=headers, timeout=None, trust_env=False)

            if self._server.transport == "sse":
                async with sse_client(
                    str(url), httpx_client_factory=make_http_client, max_sse_event_size=_MAX_BYTES_PER_EVENT
                ) as streams:
                    yield streams
                return
            async with (
                make_http_client() as client,
                streamable_http_client(
                    str(url),
                    http_client=client,
                    terminate_on_close=False,
                    keep_open_on_network_error=True,
                    max_sse_event_size=_MAX_BYTES_PER_EVENT,
                ) as streams,
            ):
                yield streams

    async def _wait_for_port(self, host: str, port: int) -> None:
        """Wait until a port answers, since a service without a healthcheck may not be listening yet.

        The caller limits the time.
        """
        while True:
            try:
                async with self._launcher.connection(host, port):
                    self._connection_error = ""
                    return
            except ConnectionRefusedError as error:
                self._connection_error = str(error)
            await asyncio.sleep(_POLL_SECONDS)


def _parse_message(line: bytes) -> SessionMessage | None:
    """Parse a line of a server's output. Return None if it is no message, such as a banner or a log."""
    try:
        # Unlike pydantic, this reads the half of an emoji that a JavaScript server leaves when it cuts text.
        values = Fields.parse(line).values
        return SessionMessage(jsonrpc_message_adapter.validate_python(values, by_name=False))
    except (BadRequest, ValidationError):
        return None


@asynccontextmanager
async def _forward_port(launcher: ProcessLauncher, host: str, port: int) -> AsyncIterator[Path]:
    """Yield a private Unix socket that leads to a port, as the sandbox reaches it."""
    forwarding_tasks: set[asyncio.Task[None]] = set()

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError):
                async with launcher.connection(host, port) as relay, task_group() as group:
                    group.create_task(_copy(reader, relay.writer))
                    group.create_task(_copy(relay.reader, writer))
        finally:
            writer.close()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(forward(reader, writer))
        forwarding_tasks.add(task)
        task.add_done_callback(forwarding_tasks.discard)

    # A socket's path may take only about 100 bytes, which a run's own scratch folder can exceed.
    with tempfile.TemporaryDirectory(prefix="lorimer-", dir="/tmp") as folder:
        path = Path(folder, "socket")
        server = await asyncio.start_unix_server(accept, path)
        try:
            yield path
        finally:
            server.close()
            for task in forwarding_tasks:
                task.cancel()


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    """Copy a stream until it ends or reaches the limit, and then close the target."""
    copied = 0
    while copied < _MAX_BYTES_PER_CONNECTION and (chunk := await source.read(_READ_BYTES)):
        if target.is_closing():
            break
        copied += len(chunk)
        target.write(chunk)
        await target.drain()
    target.close()
