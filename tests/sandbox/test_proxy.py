import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from lorimer.sandbox.network.proxy import Proxy
from lorimer.tasks.network_policy import NetworkPolicy

PUBLIC = NetworkPolicy(is_public=True)


@asynccontextmanager
async def send_request(proxy, line):
    """Send the proxy a request, in which PORT is that of an echo server on the loopback."""

    async def echo(reader, writer):
        while chunk := await reader.read(100):
            writer.write(chunk)
        writer.close()

    listener = socket.create_server(("127.0.0.1", 0))
    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server, proxy.serving(listener):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(f"{line}\r\n\r\n".replace("PORT", str(server.sockets[0].getsockname()[1])).encode())
        yield (await reader.readuntil(b"\r\n\r\n")).split()[1].decode(), reader, writer
        writer.close()


def fetch_status(granted, line):
    async def ask():
        async with send_request(Proxy(granted, PUBLIC), line) as (status, _, _):
            return status

    return asyncio.run(ask())


@pytest.mark.parametrize(
    ("entry", "host", "is_allowed"),
    [
        ("example.com", "example.com", True),
        ("example.com", "a.example.com", False),
        ("*.example.com", "a.b.example.com", True),
        ("*.example.com", "example.com", False),
        ("*.example.com", "badexample.com", False),
        ("*.example.com", "*.a.example.com", True),
        ("192.0.2.0/24", "192.0.2.7", True),
        ("192.0.2.0/24", "192.0.2.0/23", False),
        ("192.0.2.0/24", "2001:db8::1", False),
        ("*.2.7", "192.0.2.7", False),
    ],
)
def test_entries_match_as_in_harbor(entry, host, is_allowed):
    assert NetworkPolicy(allowed_hosts=(entry,)).allows(host) == is_allowed


@pytest.mark.parametrize(
    ("granted", "status"),
    [
        (PUBLIC, "403"),
        (NetworkPolicy(allowed_hosts=("localhost",)), "403"),
        (NetworkPolicy(allowed_hosts=("localhost", "127.0.0.1")), "200"),
    ],
)
def test_a_name_leads_to_this_machine_only_if_the_user_allows_that_address(granted, status):
    assert fetch_status(granted, "CONNECT localhost:PORT HTTP/1.1") == status


def test_a_name_that_is_not_allowed_is_not_looked_up(monkeypatch):
    looked_up = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *more: looked_up.append(host) or [])
    assert (
        fetch_status(NetworkPolicy(allowed_hosts=("127.0.0.1",)), "GET http://localhost/ HTTP/1.1") == "403"
    )
    assert looked_up == []


@pytest.mark.parametrize("line", ["nonsense", "GET / HTTP/1.1", "CONNECT localhost:99999 HTTP/1.1"])
def test_a_malformed_request_is_refused(line):
    assert fetch_status(PUBLIC, line) == "400"


def test_a_tunnel_is_cut_when_the_phase_changes():
    async def talk():
        proxy = Proxy(NetworkPolicy(allowed_hosts=("127.0.0.1",)), PUBLIC)
        async with send_request(proxy, "CONNECT 127.0.0.1:PORT HTTP/1.1") as (_, reader, writer):
            writer.write(b"plum")
            before = await reader.readexactly(4)
            proxy.set_task_policy(NetworkPolicy())
            return before, await asyncio.wait_for(reader.read(), 10)

    assert asyncio.run(talk()) == (b"plum", b"")
