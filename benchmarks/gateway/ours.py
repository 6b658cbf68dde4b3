"""This module starts `lorimer serve` in front of the stand-in engine."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from benchmarks.gateway import work
from benchmarks.gateway.client import Episode
from benchmarks.gateway.server import KEY, Server, serving

_SETTINGS = {
    "context_tokens": work.CONTEXT_TOKENS,
    "cache_tokens": work.CONTEXT_TOKENS,
    "reply_tokens": 128,
    "max_calls": 1000,
}


@dataclass(frozen=True)
class Lorimer:
    server: Server
    title: str = "Lorimer"

    async def open(self) -> Episode:
        episode = await self.server.ask("POST", "/episodes", {})
        return Episode(episode["id"], key=episode["api_key"])

    async def close(self, episode: Episode) -> list[list[int]]:
        record = await self.server.ask("POST", f"/episodes/{episode.id}/finish", {"reward": 1})
        return [call["completion_token_ids"] for call in record["calls"]]


@asynccontextmanager
async def lorimer(engine: Server) -> AsyncIterator[Lorimer]:
    command = [sys.executable, "-m", "lorimer", "serve", "--model", work.MODEL, "--engine-url", engine.url]
    command += ["--keep-finished", "0"]
    for name, value in _SETTINGS.items():
        command += ["--set", f"episode.{name}={value}"]
    environment = {"LORIMER_ADMIN_KEY": KEY}
    async with serving("lorimer", lambda port: [*command, "--port", port], environment=environment) as server:
        yield Lorimer(server)
