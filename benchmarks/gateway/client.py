"""This module runs an episode as a Chat Completions harness would."""

import time
from dataclasses import dataclass
from typing import Protocol

import orjson

from benchmarks.gateway import work
from benchmarks.gateway.server import KEY, Failure, Server
from benchmarks.gateway.work import Json


@dataclass(frozen=True)
class Episode:
    id: str
    path: str = "/v1/chat/completions"
    key: str = KEY


class Gateway(Protocol):
    @property
    def server(self) -> Server: ...

    @property
    def title(self) -> str: ...

    async def open(self) -> Episode: ...

    async def close(self, episode: Episode) -> list[list[int]]:
        """End the episode, and give the sampled ids that were recorded for each call."""


async def timed(server: Server, episode: Episode, request: Json) -> tuple[float, Json]:
    """The client's own encoding and decoding is left out."""
    body = orjson.dumps(request)
    start = time.perf_counter()
    answer = await server.send("POST", episode.path, body, episode.key)
    return time.perf_counter() - start, orjson.loads(answer)


class Client:
    """Sends the whole conversation each turn, with every reply as it came."""

    def __init__(self, server: Server, episode: Episode, number: int, **extra: object) -> None:
        self.episode = episode
        self.seconds: list[float] = []
        self.prompt_tokens: list[int] = []
        self._server = server
        self._number = number
        self._messages = work.opening(number)
        self._request = {"model": work.MODEL, "messages": self._messages, "tools": work.TOOLS, **extra}

    async def run_until(self, turns: int) -> None:
        for turn in range(len(self.seconds), turns):
            seconds, answer = await timed(self._server, self.episode, self._request)
            reply = answer["choices"][0]["message"]
            calls = reply.get("tool_calls") or []
            arguments = [orjson.loads(call["function"]["arguments"]) for call in calls]
            if arguments != [{"command": work.script()[turn].command}]:
                raise Failure(f"{self._server.name} gave the wrong reply at turn {turn}: {reply}")
            output = work.tool_output(self._number, turn)
            self._messages += [reply, {"role": "tool", "tool_call_id": calls[0]["id"], "content": output}]
            self.seconds.append(seconds)
            self.prompt_tokens.append(answer["usage"]["prompt_tokens"])
