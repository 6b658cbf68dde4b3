"""This module starts the other gateways, unmodified. Each records token ids and logprobs in memory."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from benchmarks.gateway import work
from benchmarks.gateway.client import Episode, Gateway
from benchmarks.gateway.server import HOME, HOST, KEY, Server, serving
from benchmarks.peer import peer_python

_RLLM = "0.1.0"
_LIGHTNING = "1.0.2"
_OPENENV = "0.10.0"
# No peer asks for these, but each is faster with them: uvicorn takes up the first two, and
# without the third httpx retries a failed import several times a call.
_SPEEDUPS = ("uvloop", "httptools", "sniffio")


def _python(name: str, *requirements: str) -> Path:
    return peer_python(name, *requirements, *_SPEEDUPS, shared=False)


@dataclass(frozen=True)
class _Rllm:
    server: Server
    title: str = f"rllm-model-gateway {_RLLM}"

    async def open(self) -> Episode:
        session = await self.server.ask("POST", "/sessions", {})
        return Episode(session["session_id"], path=f"{session['url']}/chat/completions")

    async def close(self, episode: Episode) -> list[list[int]]:
        traces = await self.server.ask("GET", f"/sessions/{episode.id}/traces")
        await self.server.ask("DELETE", f"/sessions/{episode.id}")
        return [trace["completion_token_ids"] for trace in traces]


@asynccontextmanager
async def rllm(engine: Server) -> AsyncIterator[Gateway]:
    python = _python("rllm", f"rllm-model-gateway=={_RLLM}")
    command = [python, "-m", "rllm_model_gateway", "--host", HOST, "--worker", f"{engine.url}/v1"]
    command += ["--store", "memory", "--log-level", "warning"]  # its default store is SQLite
    async with serving("rllm", lambda port: [*command, "--port", port]) as server:
        yield _Rllm(server)


@dataclass(frozen=True)
class _Lightning:
    server: Server
    title: str = f"agentlightning {_LIGHTNING}"

    async def open(self) -> Episode:
        name = uuid4().hex
        await self.server.ask("POST", "/api/rollouts", [{"rollout_id": name, "input": {}}])
        return Episode(name, path=f"/proxy/rollout/{name}/attempt/0/mode/train/openai/v1/chat/completions")

    async def close(self, episode: Episode) -> list[list[int]]:
        events = await self.server.ask("GET", f"/api/rollouts/{episode.id}/events?format=triplet")
        await self.server.ask("DELETE", f"/api/rollouts/{episode.id}")
        return [event["data"]["response_token_ids"] for event in events]


@asynccontextmanager
async def lightning(engine: Server) -> AsyncIterator[Gateway]:
    # It declares Python 3.12, but its server runs on 3.11, so every side can use one interpreter.
    python = _python("agentlightning", f"agentlightning=={_LIGHTNING}", "--ignore-requires-python")
    command = [python, "-m", "agentlightning.server", f"host={HOST}", f"key={KEY}"]
    command += [f"default_proxy.model_name={work.MODEL}", "hydra/job_logging=disabled"]
    command += [f"hydra.run.dir='{HOME}'", "hydra.output_subdir=null"]
    async with serving("agentlightning", lambda port: [*command, f"port={port}"], "/healthz") as server:
        await server.ask("POST", "/api/models", [{"model": work.MODEL, "endpoint": f"{engine.url}/v1"}])
        yield _Lightning(server)


@dataclass(frozen=True)
class _OpenEnv:
    server: Server
    title: str = f"openenv {_OPENENV}"

    async def open(self) -> Episode:
        session = await self.server.ask("POST", "/sessions", {"purpose": "train"})
        return Episode(session["session_id"], key=session["session_id"])

    async def close(self, episode: Episode) -> list[list[int]]:
        entries = await self.server.ask("GET", f"/sessions/{episode.id}/trace_entries")
        await self.server.ask("DELETE", f"/sessions/{episode.id}")
        return [entry["completion_token_ids"] for entry in entries["entries"]]


@asynccontextmanager
async def openenv(engine: Server) -> AsyncIterator[Gateway]:
    python = _python("openenv", f"openenv=={_OPENENV}")
    command = [python, "-m", "openenv.core.harness.capture.server", "--host", HOST, "--admin-key", KEY]
    command += ["--llm-url", engine.url, "--model", work.MODEL, "--capture-level", "tokens"]
    async with serving("openenv", lambda port: [*command, "--port", port]) as server:
        yield _OpenEnv(server)


PEERS = (rllm, lightning, openenv)
