"""An HTTP proxy outside a sandbox, which is the sandbox's only way to other hosts.

It connects to a host only if both the user and the task's current phase allow that host. A name that is not
allowed is never looked up, since a look-up could carry data out too.
"""

import asyncio
import socket
from asyncio import StreamReader, StreamWriter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

from lorimer.tasks.network_policy import NetworkPolicy, is_listed, normalize_host
from lorimer.tasks.task import Task

PROXY_PORT = 24682
_MOST_CONNECTIONS = 128
_PATIENCE_SECONDS = 30
_READ_BYTES = 1 << 16
_NOT_PASSED_ON = ("host", "connection", "proxy-connection", "proxy-authorization")


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status

    def send(self, client: StreamWriter) -> None:
        body = f"Lorimer's proxy: {self}\n".encode()
        headers = [f"HTTP/1.1 {self.status.value} {self.status.phrase}", f"Content-Length: {len(body)}"]
        headers += ["Connection: close", 'Proxy-Authenticate: Basic realm="lorimer"']
        client.write("\r\n".join([*headers, "", ""]).encode() + body)


@dataclass(frozen=True)
class Request:
    """`head` is what the host is sent first. It is empty for a CONNECT, which asks for a tunnel."""

    host: str
    port: int
    head: bytes
    authorization: str


async def read_request(reader: StreamReader) -> Request:
    try:
        raw = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _PATIENCE_SECONDS)
        first_line, *lines = raw.decode("latin-1").removesuffix("\r\n\r\n").split("\r\n")
        method, target, version = first_line.split(" ")
        url = urlsplit(f"http://{target}" if method == "CONNECT" else target)
        host = normalize_host(url.hostname or "")
        port = url.port or 80
        if url.scheme != "http" or "*" in host:
            raise ValueError(target)
    except (ValueError, OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError) as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, "it takes CONNECT, or a request for an http:// URL") from error
    headers = [(name.lower(), value.strip()) for name, _, value in (line.partition(":") for line in lines)]
    authorization = dict(headers).get("proxy-authorization", "")
    if method == "CONNECT":
        return Request(host, port, b"", authorization)
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    kept = [line for line, (name, _) in zip(lines, headers, strict=True) if name not in _NOT_PASSED_ON]
    # The client's next request may be for another host, so it must come on a new connection.
    ours = [f"{method} {path} {version}", f"Host: {url.netloc.rpartition('@')[2]}", "Connection: close"]
    return Request(host, port, "\r\n".join([*ours, *kept, "", ""]).encode("latin-1"), authorization)


class Proxy:
    """The proxy of one container. `granted` is what the user allows."""

    def __init__(self, granted: NetworkPolicy, first: NetworkPolicy) -> None:
        self._granted = granted
        self._asked = first
        self._clients: set[StreamWriter] = set()

    def turn_to(self, asked: NetworkPolicy) -> None:
        """Follow another phase's policy. Connections that were made under a different one are cut."""
        if asked != self._asked:
            self._asked = asked
            for client in self._clients:
                client.transport.abort()

    def close(self) -> None:
        self.turn_to(NetworkPolicy())

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        server = await asyncio.start_server(self.answer, sock=listener)
        try:
            yield
        finally:
            server.close()

    async def answer(
        self, reader: StreamReader, client: StreamWriter, request: Request | None = None
    ) -> None:
        """Serve one connection to its end. Pass its request if that has been read already."""
        self._clients.add(client)
        try:
            if len(self._clients) > _MOST_CONNECTIONS:
                raise Refusal(
                    HTTPStatus.SERVICE_UNAVAILABLE, f"over {_MOST_CONNECTIONS} connections are open"
                )
            await self._relay(request or await read_request(reader), reader, client)
        except Refusal as refusal:
            refusal.send(client)
        except asyncio.CancelledError:
            pass  # The event loop is ending, and asyncio would log this as an error.
        finally:
            self._clients.discard(client)
            client.close()

    async def _relay(self, request: Request, reader: StreamReader, client: StreamWriter) -> None:
        host_reader, host = await self._connect(request)
        if request.head:
            host.write(request.head)
        else:
            client.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        sending = asyncio.create_task(_copy(reader, host))
        receiving = asyncio.create_task(_copy(host_reader, client))
        cut = asyncio.create_task(_closed(client))
        try:
            await asyncio.wait([receiving, cut], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
            receiving.cancel()
            host.transport.abort()

    async def _connect(self, request: Request) -> tuple[StreamReader, StreamWriter]:
        if not self._asked.allows(request.host):
            raise Refusal(HTTPStatus.FORBIDDEN, f"the task does not allow {request.host} now")
        if not self._granted.allows(request.host):
            raise Refusal(HTTPStatus.FORBIDDEN, f"{request.host} is not in sandbox.allowed_hosts")
        with suppress(OSError):
            for address in await self._addresses_of(request):
                with suppress(OSError):
                    # By address, since a second look-up could give another answer.
                    return await asyncio.wait_for(
                        asyncio.open_connection(address, request.port), _PATIENCE_SECONDS
                    )
        raise Refusal(HTTPStatus.BAD_GATEWAY, f"{request.host} did not answer on port {request.port}")

    async def _addresses_of(self, request: Request) -> list[str]:
        """Whoever owns a name can point it at this machine, so such an address must be allowed itself."""
        found = await asyncio.get_running_loop().getaddrinfo(
            request.host, request.port, type=socket.SOCK_STREAM
        )
        addresses = [str(entry[4][0]) for entry in found]
        allowed = [
            one for one in addresses if not _is_local(one) or is_listed(one, self._granted.allowed_hosts)
        ]
        if not allowed:
            reason = (
                f"{request.host} is the local address {addresses[0]}, which is not in sandbox.allowed_hosts"
            )
            raise Refusal(HTTPStatus.FORBIDDEN, reason)
        return allowed


def proxy_for(task: Task, granted: NetworkPolicy) -> Proxy | None:
    """Return a proxy for the task's container, unless it could never reach a host."""
    may_reach_a_host = granted.allows_any and any(policy.allows_any for policy in task.network_policies)
    return Proxy(granted, task.network) if may_reach_a_host else None


def proxy_variables(url: str, own_hosts: Sequence[str]) -> dict[str, str]:
    """Return the variables that send programs to the proxy for all but the sandbox's own hosts."""
    direct = ",".join(dict.fromkeys(["localhost", "127.0.0.1", "::1", "sandbox", *own_hosts]))
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": direct}
    return (
        variables | {name.upper(): value for name, value in variables.items()} | {"NODE_USE_ENV_PROXY": "1"}
    )


def _is_local(text: str) -> bool:
    address = ip_address(text)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_link_local or address.is_unspecified


async def _copy(source: StreamReader, target: StreamWriter) -> None:
    with suppress(OSError):
        while chunk := await source.read(_READ_BYTES):
            if target.is_closing():
                return
            target.write(chunk)
            await target.drain()
        if not target.is_closing():
            target.write_eof()


async def _closed(client: StreamWriter) -> None:
    with suppress(OSError):
        await client.wait_closed()
