"""This module starts long-lived processes in a sandbox, and gives the caller pipes to them.

A launcher script runs in the sandbox's background and starts each process, which connects back through the
gateway's port. So this works alike in every kind of sandbox, and needs only bash and cat in the task's image.
The white-box harness reaches a task's MCP servers in this way.
"""

import asyncio
import socket
from base64 import b64encode
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from shlex import quote
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from lorimer.core.errors import InfrastructureError
from lorimer.sandbox.network.gateway_port import RAW_PATH, RawConnections
from lorimer.sandbox.protocol import HarnessProcess, Sandbox

_CONNECT_SECONDS = 60
_MAX_LINE_BYTES = 16 << 20
_KEPT_ERROR_BYTES = 1000
_READ_BYTES = 1 << 16

# The launcher first reports its variables, and ends the list with an empty name. It then reads requests.
# A request is a token for the process's input and output, a token for its errors, and its command.
_LAUNCHER = rf"""
call_back() {{
    exec {{line}}<>"/dev/tcp/$host/$port" &&
        printf 'GET {RAW_PATH}/%s HTTP/1.1\r\nHost: sandbox\r\n\r\n' "$1" >&$line &&
        read -r -u $line
}}
receive() {{ IFS= read -r -d '' -u $orders "$1"; }}
call_back "$first_token" || exit
orders=$line
for name in $(compgen -e); do printf '%s\0%s\0' "$name" "${{!name}}"; done >&$orders
printf '\0' >&$orders
while receive pipe_token && receive errors_token && receive program; do
    (
        call_back "$pipe_token" && pipe=$line && call_back "$errors_token" &&
            exec /bin/bash -c "$program" <&$pipe >&$pipe 2>&$line {{pipe}}>&- {{line}}>&- {{orders}}>&-
    ) &
done
"""
# The relay joins its input and output to a TCP port. It prints a newline once it is connected, and ends when
# either side disconnects.
# Whenever bash reads a line of its script, it forgets the jobs that have ended, and `wait -n` would then
# miss a server that was quick to disconnect. The braces make bash read all three lines before it runs one.
_RELAY = """LC_ALL=C; exec 3<>{address} || exit
echo
{{
    cat <&0 >&3 &
    cat <&3 &
    wait -n
}}
kill $(jobs -p)"""
_SET_BY_BASH = ("_", "PWD", "OLDPWD", "SHLVL")


class PipedProcess:
    """A PipedProcess runs in the sandbox. `reader` is its standard output, and `writer` its input."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, errors: asyncio.StreamReader
    ) -> None:
        self.reader = reader
        self.writer = writer
        self._last_errors = b""
        self.reading_errors = asyncio.create_task(self._keep_last_errors(errors))

    async def last_errors(self) -> str:
        """Return the end of its standard error. If it has just ended, that may still be on its way."""
        await asyncio.wait([self.reading_errors], timeout=0.5)
        return self._last_errors.decode(errors="replace").strip()

    async def _keep_last_errors(self, errors: asyncio.StreamReader) -> None:
        with suppress(OSError):
            while chunk := await errors.read(_READ_BYTES):
                self._last_errors = (self._last_errors + chunk)[-_KEPT_ERROR_BYTES:]


class ProcessLauncher:
    """A ProcessLauncher starts processes as the agent's user, in its folder and with its `variables`."""

    def __init__(
        self, connections: RawConnections, replies: asyncio.StreamReader, requests: asyncio.StreamWriter
    ) -> None:
        self._connections = connections
        self._replies = replies
        self._requests = requests
        self.variables: dict[str, str] = {}

    async def read_variables(self) -> None:
        """Read the environment variables that the launcher reports as it starts."""

        async def next_word() -> str:
            return (await self._replies.readuntil(b"\0"))[:-1].decode(errors="replace")

        while name := await next_word():
            value = await next_word()
            if name not in _SET_BY_BASH:
                self.variables[name] = value

    @asynccontextmanager
    async def process(self, command: str) -> AsyncIterator[PipedProcess]:
        """Start a process. Raise OSError if that fails, as when the agent has killed the launcher."""
        if self._replies.at_eof() or self._requests.is_closing():
            raise ConnectionError("the process that connects to the sandbox has ended")

        async with AsyncExitStack() as stack:
            pipe_token, pipe = await stack.enter_async_context(self._connections.expect())
            errors_token, errors = await stack.enter_async_context(self._connections.expect())
            request = (pipe_token, errors_token, command.replace("\0", ""))
            self._requests.write("".join(f"{word}\0" for word in request).encode())

            reader, writer = await stack.enter_async_context(_open_streams(pipe))
            error_reader, _ = await stack.enter_async_context(_open_streams(errors))
            process = PipedProcess(reader, writer, error_reader)
            stack.callback(process.reading_errors.cancel)
            yield process

    @asynccontextmanager
    async def connection(self, host: str, port: int) -> AsyncIterator[PipedProcess]:
        """Connect to a port as the agent's commands would: with the sandbox's host names, rules and proxy."""
        proxy = urlsplit(self.variables.get("https_proxy", ""))
        exceptions = {"no": self.variables.get("no_proxy", "")}
        if not proxy.hostname or proxy_bypass_environment(host, exceptions):
            async with self._relay(host, port) as relay:
                yield relay
            return

        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        async with self._relay(proxy.hostname, proxy.port or 80) as relay:
            await _open_tunnel(relay, proxy, target)
            yield relay

    @asynccontextmanager
    async def _relay(self, host: str, port: int) -> AsyncIterator[PipedProcess]:
        async with self.process(_RELAY.format(address=quote(f"/dev/tcp/{host}/{port}"))) as relay:
            if not await relay.reader.readline():
                reason = _extract_reason(await relay.last_errors())
                error_type = ConnectionRefusedError if "refused" in reason else ConnectionError
                raise error_type(f"could not connect to {host}:{port}: {reason}")
            yield relay


def _extract_reason(errors: str) -> str:
    """Return the reason in bash's first error, and skip any warning before it, such as about a locale."""
    first_error = next((line for line in errors.splitlines() if ": warning: " not in line), "")
    return first_error.rpartition(": ")[2]


async def _open_tunnel(relay: PipedProcess, proxy: SplitResult, target: str) -> None:
    """Ask the proxy at the other end of the relay for a tunnel to the target."""
    lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
    if proxy.username:
        credentials = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
        lines.append(f"Proxy-Authorization: Basic {b64encode(credentials.encode()).decode()}")
    relay.writer.write("\r\n".join([*lines, "", ""]).encode())

    status_line = await relay.reader.readline()
    status = status_line.decode(errors="replace").partition(" ")[2].strip()
    if not status.startswith("200"):
        raise ConnectionError(f"the sandbox's proxy did not connect to {target}: {status}")
    while (await relay.reader.readline()).strip():
        pass  # the rest of the proxy's answer


@asynccontextmanager
async def open_launcher(sandbox: Sandbox) -> AsyncIterator[ProcessLauncher]:
    """Run a launcher in the sandbox, which still accepts commands. Leaving stops all that it has started."""
    connections = sandbox.switchboard.raw_connections
    gateway = urlsplit(sandbox.gateway_url)
    started = asyncio.Event()
    async with connections.expect() as (token, arrival):
        launcher_process = HarnessProcess(
            command=f"host={gateway.hostname} port={gateway.port} first_token={token}{_LAUNCHER}",
            env={},
            files={},
            programs=None,
            memory_mb=0,
            on_exit=lambda: None,
            stop=asyncio.Event(),
            on_start=started.set,
        )
        hosting = asyncio.create_task(sandbox.host(launcher_process))
        hosting.add_done_callback(lambda _: started.set())
        try:
            await started.wait()
            async with AsyncExitStack() as stack:
                try:
                    async with asyncio.timeout(_CONNECT_SECONDS):
                        events: list[asyncio.Future[Any]] = [arrival, hosting]
                        await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
                        if not arrival.done():
                            raise EOFError
                        replies, requests = await stack.enter_async_context(_open_streams(arrival))
                        launcher = ProcessLauncher(connections, replies, requests)
                        await launcher.read_variables()
                except (OSError, EOFError) as error:
                    raise InfrastructureError("a sandbox did not connect to the gateway's port") from error
                yield launcher
        finally:
            launcher_process.stop.set()
            await hosting


@asynccontextmanager
async def _open_streams(
    arrival: asyncio.Future[socket.socket],
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    connection = await asyncio.wait_for(arrival, _CONNECT_SECONDS)
    # The transport gets a copy, because it and RawConnections each close what they hold.
    reader, writer = await asyncio.open_connection(sock=connection.dup(), limit=_MAX_LINE_BYTES)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()
