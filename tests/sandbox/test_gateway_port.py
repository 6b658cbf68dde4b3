import asyncio
import socket
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from lorimer.sandbox.network.gateway_port import RAW_PATH, GatewayPort


@asynccontextmanager
async def connect_to(port):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with port.serving(listener), aiohttp.ClientSession(url) as client:
            yield client


async def describe_request(request):
    return web.Response(text=f"{request.method} {request.path} {len(await request.read())}")


def test_a_handler_that_is_set_while_serving_gets_requests_for_any_path():
    async def send_requests():
        port = GatewayPort()
        async with connect_to(port) as client:
            before = await client.post("/v1/messages")
            port.handler = describe_request
            # This is over aiohttp's default limit on a body.
            large = await client.post("/v1/messages", data="x" * (1 << 20) + "x")
            other = await client.get("/")
            return before.status, await large.text(), await other.text()

    assert asyncio.run(send_requests()) == (404, "POST /v1/messages 1048577", "GET / 0")


def test_a_token_opens_one_raw_connection():
    async def use_token_twice():
        port = GatewayPort()
        port.handler = describe_request
        with socket.create_server(("127.0.0.1", 0)) as listener:
            async with port.serving(listener), port.raw_connections.expect() as (token, arrival):
                first_lines = []
                for _ in range(2):
                    reader, writer = await asyncio.open_connection(*listener.getsockname())
                    writer.write(f"GET {RAW_PATH}/{token} HTTP/1.1\r\nHost: sandbox\r\n\r\n".encode())
                    first_lines.append(await reader.readline())
                    writer.close()
                return arrival.done(), first_lines

    assert asyncio.run(use_token_twice()) == (True, [b"\n", b"HTTP/1.1 404 Not Found\r\n"])
