"""This module runs a server on loopback for as long as it is needed."""

import asyncio
import os
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
import orjson

from benchmarks.peer import ROOT, WORK

HOST = "127.0.0.1"
KEY = "benchmark"  # the admin key of every server that has one
HOME = WORK / "gateway"

_START_SECONDS = 180
_ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "GRADIO_ANALYTICS_ENABLED": "False", "no_proxy": HOST}


class Failure(Exception):
    """The benchmark cannot give a true figure."""


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    pid: int
    http: aiohttp.ClientSession

    async def send(self, method: str, path: str, body: bytes | None, key: str) -> bytes:
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        try:
            async with self.http.request(method, self.url + path, data=body, headers=headers) as response:
                answer = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Failure(f"{self.name} did not answer {method} {path}: {error!r}") from error
        if not response.ok:
            raise Failure(f"{self.name} answered {method} {path} with {response.status}: {answer[:300]!r}")
        return answer

    async def ask(self, method: str, path: str, body: object = None) -> Any:
        answer = await self.send(method, path, None if body is None else orjson.dumps(body), KEY)
        return orjson.loads(answer) if answer else None

    @asynccontextmanager
    async def crowd(self) -> AsyncIterator["Server"]:
        """The same server, over as many new connections as there are callers."""
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            yield replace(self, http=http)


@asynccontextmanager
async def serving(
    name: str,
    command: Callable[[int], Sequence[object]],
    health: str = "/health",
    environment: Mapping[str, str] | None = None,
) -> AsyncIterator[Server]:
    """`command` is given a free port."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            [str(part) for part in command(port)],
            cwd=ROOT,
            env={**os.environ, **_ENVIRONMENT, **(environment or {})},
            stdout=log,
            stderr=log,
        )
    try:
        # uvicorn hangs up after 5 idle seconds, which must not meet a request on its way.
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(keepalive_timeout=3)) as http:
            server = Server(name, f"http://{HOST}:{port}", process.pid, http)
            await _until_ready(server, health, process)
            yield server
    finally:
        # None of them holds anything worth a clean shutdown.
        process.kill()
        process.wait()


async def _until_ready(server: Server, health: str, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            await server.send("GET", health, None, KEY)
        except Failure:
            await asyncio.sleep(0.2)
        else:
            return
    raise Failure(f"{server.name} did not start")
