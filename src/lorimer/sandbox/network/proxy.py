"""This module is an HTTP proxy that runs outside a sandbox, and is the sandbox's only way to other hosts.

The proxy connects to a host only if both the user and the task's current phase allow that host. A name that
is not allowed is never looked up, since a DNS query could carry data out too.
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
_MAX_CONNECTIONS = 128
_TIMEOUT_SECONDS = 30
_READ_BYTES = 1 << 16
_DROPPED_HEADERS = ("host", "connection", "proxy-connection", "proxy-authorization")


class ProxyError(Exception):
    """The proxy refuses a request, or cannot serve it."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status

    def send(self, client: StreamWriter) -> None:
        """Send this error to the client, as an HTTP response."""
        body = f"Lorimer's proxy: {self}\n".encode()
        lines = [
            f"HTTP/1.1 {self.status.value} {self.status.phrase}",
            f"Content-Length: {len(body)}",
            "Connection: close",
            'Proxy-Authenticate: Basic realm="lorimer"',
        ]
        client.write("\r\n".join([*lines, "", ""]).encode() + body)


@dataclass(frozen=True)
class ProxyRequest:
    """A ProxyRequest is a client's request to reach one host."""

    host: str
    port: int
    head: bytes
    """The request line and headers to send to the host. It is empty for CONNECT, which asks for a tunnel."""
    authorization: str


async def read_request(reader: StreamReader) -> ProxyRequest:
    """Read the head of a client's request. Raise ProxyError if it is malformed or does not come in time."""
    try:
        raw = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _TIMEOUT_SECONDS)
        request_line, *header_lines = raw.decode("latin-1").removesuffix("\r\n\r\n").split("\r\n")
        method, target, version = request_line.split(" ")
        url = urlsplit(f"http://{target}" if method == "CONNECT" else target)
        host = normalize_host(url.hostname or "")
        port = url.port or 80
        if url.scheme != "http" or "*" in host:
            raise ValueError(target)
    except (ValueError, OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError) as error:
        reason = "it takes CONNECT, or a request for an http:// URL"
        raise ProxyError(HTTPStatus.BAD_REQUEST, reason) from error

    authorization = ""
    kept_lines = []
    for line in header_lines:
        name, _, value = line.partition(":")
        if name.lower() == "proxy-authorization":
            authorization = value.strip()
        if name.lower() not in _DROPPED_HEADERS:
            kept_lines.append(line)
    if method == "CONNECT":
        return ProxyRequest(host, port, b"", authorization)

    path = url.path or "/"
    if url.query:
        path += f"?{url.query}"
    # The client's next request may be for another host, so it must come on a new connection.
    new_lines = [f"{method} {path} {version}", f"Host: {url.netloc.rpartition('@')[2]}", "Connection: close"]
    head = "\r\n".join([*new_lines, *kept_lines, "", ""]).encode("latin-1")
    return ProxyRequest(host, port, head, authorization)


class Proxy:
    """A Proxy serves one container. The user allows `granted`, and the task allows `task_policy`."""

    def __init__(self, granted: NetworkPolicy, task_policy: NetworkPolicy) -> None:
        self._granted = granted
        self._task_policy = task_policy
        self._clients: set[StreamWriter] = set()

    def set_task_policy(self, policy: NetworkPolicy) -> None:
        """Follow another phase's policy, and cut the connections that were made under a different one."""
        if policy != self._task_policy:
            self._task_policy = policy
            for client in self._clients:
                client.transport.abort()

    def close(self) -> None:
        """Allow no host from now on."""
        self.set_task_policy(NetworkPolicy())

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        """Answer the connections to a listening socket, until the context ends."""
        server = await asyncio.start_server(self.answer, sock=listener)
        try:
            yield
        finally:
            server.close()

    async def answer(
        self, reader: StreamReader, client: StreamWriter, request: ProxyRequest | None = None
    ) -> None:
        """Serve one connection to its end. Pass its request if that has been read already."""
        self._clients.add(client)
        try:
            if len(self._clients) > _MAX_CONNECTIONS:
                reason = f"over {_MAX_CONNECTIONS} connections are open"
                raise ProxyError(HTTPStatus.SERVICE_UNAVAILABLE, reason)
            if request is None:
                request = await read_request(reader)
            await self._relay(request, reader, client)
        except ProxyError as error:
            error.send(client)
        except asyncio.CancelledError:
            pass  # The event loop is ending, and asyncio would log this as an error.
        finally:
            self._clients.discard(client)
            client.close()

    async def _relay(self, request: ProxyRequest, reader: StreamReader, client: StreamWriter) -> None:
        host_reader, host_writer = await self._connect(request)
        if request.head:
            host_writer.write(request.head)
        else:
            client.write(b"HTTP/1.1 200 Connection established\r\n\r\n")

        sending = asyncio.create_task(_copy(reader, host_writer))
        receiving = asyncio.create_task(_copy(host_reader, client))
        client_closed = asyncio.create_task(_wait_until_closed(client))
        try:
            await asyncio.wait([receiving, client_closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
            receiving.cancel()
            host_writer.transport.abort()

    async def _connect(self, request: ProxyRequest) -> tuple[StreamReader, StreamWriter]:
        if not self._task_policy.allows(request.host):
            raise ProxyError(HTTPStatus.FORBIDDEN, f"the task does not allow {request.host} now")
        if not self._granted.allows(request.host):
            raise ProxyError(HTTPStatus.FORBIDDEN, f"{request.host} is not in sandbox.allowed_hosts")

        with suppress(OSError):
            for address in await self._resolve(request):
                with suppress(OSError):
                    # This connects by address, since a second look-up could give another answer.
                    connecting = asyncio.open_connection(address, request.port)
                    return await asyncio.wait_for(connecting, _TIMEOUT_SECONDS)
        raise ProxyError(HTTPStatus.BAD_GATEWAY, f"{request.host} did not answer on port {request.port}")

    async def _resolve(self, request: ProxyRequest) -> list[str]:
        """Return the host's addresses that may be connected to.

        Whoever owns a name can point it at this machine, so a local address must itself be allowed.
        """
        loop = asyncio.get_running_loop()
        entries = await loop.getaddrinfo(request.host, request.port, type=socket.SOCK_STREAM)
        addresses = [str(entry[4][0]) for entry in entries]
        allowed = [
            address
            for address in addresses
            if not _is_local(address) or is_listed(address, self._granted.allowed_hosts)
        ]
        if not allowed:
            reason = (
                f"{request.host} is the local address {addresses[0]}, which is not in sandbox.allowed_hosts"
            )
            raise ProxyError(HTTPStatus.FORBIDDEN, reason)
        return allowed


def create_proxy(task: Task, granted: NetworkPolicy) -> Proxy | None:
    """Return a proxy for the task's container, or None if it could never reach a host."""
    may_reach_a_host = granted.allows_any and any(policy.allows_any for policy in task.network_policies)
    return Proxy(granted, task.network) if may_reach_a_host else None


def build_proxy_variables(url: str, own_hosts: Sequence[str]) -> dict[str, str]:
    """Return the variables that send programs to the proxy for all but the sandbox's own hosts."""
    direct_hosts = ",".join(dict.fromkeys(["localhost", "127.0.0.1", "::1", "sandbox", *own_hosts]))
    lower_case = {"http_proxy": url, "https_proxy": url, "no_proxy": direct_hosts}
    upper_case = {name.upper(): value for name, value in lower_case.items()}
    return lower_case | upper_case | {"NODE_USE_ENV_PROXY": "1"}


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


async def _wait_until_closed(client: StreamWriter) -> None:
    with suppress(OSError):
        await client.wait_closed()
