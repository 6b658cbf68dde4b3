"""The routes with which an outside trainer opens, reads and finishes episodes."""

import asyncio
import secrets
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from lorimer.core.http import Json, bearer_token, digest, json_response
from lorimer.core.memory import release_freed_memory
from lorimer.core.records import ModelCall, build_prompts, count_branches
from lorimer.gateway.apis.base import Fault
from lorimer.gateway.apis.fields import Fields
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.recording import Recording
from lorimer.gateway.router import Router, Session, body_of, refuse


def create_plain_app(gateway: Gateway, key: str, model: str) -> web.Application:
    switchboard = Router()
    switchboard.admit(key, lambda: gateway.open_episode(secrets.randbits(63)))

    async def health(request: web.Request) -> web.Response:
        return json_response({"status": "ready"})

    async def models(request: web.Request) -> web.Response:
        return json_response(
            {
                "object": "list",
                "data": [{"id": model, "object": "model", "created": 0, "owned_by": "lorimer"}],
            }
        )

    application = switchboard.application()
    application.router.add_get("/health", health)
    application.router.add_get("/v1/models", models)
    return application


_RELEASE_SECONDS = 1
_Handler = Callable[[web.Request], Awaitable[web.Response]]


@dataclass(frozen=True)
class _Open:
    recording: Recording
    key: str


@dataclass(frozen=True)
class _Finished:
    calls: list[ModelCall]
    reward: float


def create_episode_app(gateway: Gateway, admin_key: str, keep_finished: int) -> web.Application:
    switchboard = Router()
    episodes = _Episodes(gateway, switchboard, keep_finished)

    def for_admin(handler: _Handler) -> _Handler:
        async def guarded(request: web.Request) -> web.Response:
            if not secrets.compare_digest(digest(bearer_token(request)), digest(admin_key)):
                return refuse(
                    request, Fault(401, "invalid_api_key", "send LORIMER_ADMIN_KEY as a bearer token")
                )
            return await handler(request)

        return guarded

    async def health(request: web.Request) -> web.Response:
        return json_response({"status": "ready"})

    application = switchboard.application()
    application.router.add_get("/health", health)
    application.router.add_post("/episodes", for_admin(episodes.open))
    application.router.add_get("/episodes/{id}", for_admin(episodes.read))
    application.router.add_post("/episodes/{id}/finish", for_admin(episodes.finish))
    return application


class _Episodes:
    def __init__(self, gateway: Gateway, switchboard: Router, keep_finished: int) -> None:
        self._gateway = gateway
        self._switchboard = switchboard
        self._keep_finished = keep_finished
        self._open: dict[str, _Open] = {}
        self._finished: dict[str, _Finished] = {}
        self._next_release = 0.0

    async def open(self, request: web.Request) -> web.Response:
        seed = Fields.parse(await body_of(request)).get("seed", int) if request.can_read_body else None
        recording = self._gateway.open_episode(secrets.randbits(63) if seed is None else seed)
        name, key = uuid.uuid4().hex, self._switchboard.connect(Session(recording))
        self._open[name] = _Open(recording, key)
        return json_response({"id": name, "api_key": key})

    async def read(self, request: web.Request) -> web.Response:
        name = request.match_info["id"]
        if episode := self._open.get(name):
            return json_response(_document(name, episode.recording.calls, None))
        if finished := self._finished.get(name):
            return json_response(_document(name, finished.calls, finished.reward))
        message = f"there is no such episode; only the last {self._keep_finished} finished ones are kept"
        return refuse(request, Fault(404, "not_found", message))

    async def finish(self, request: web.Request) -> web.Response:
        """Finishing again with the same reward is a retry, and gets the same answer."""
        name, body = request.match_info["id"], Fields.parse(await body_of(request))
        reward = body.values.get("reward")
        if isinstance(reward, bool) or not isinstance(reward, int | float):
            raise body.mistake("reward", "expected a finite number")
        if name in self._finished and self._finished[name].reward != reward:
            return refuse(
                request, Fault(409, "invalid_request", "this episode has finished with another reward")
            )
        if name not in self._open:
            return await self.read(request)
        episode = self._open.pop(name)
        self._switchboard.disconnect(episode.key)
        finished = self._finished[name] = _Finished(episode.recording.calls, float(reward))
        if len(self._finished) > self._keep_finished:
            del self._finished[next(iter(self._finished))]
        self._release_soon()
        return json_response(_document(name, finished.calls, finished.reward))

    def _release_soon(self) -> None:
        loop = asyncio.get_running_loop()
        if loop.time() >= self._next_release:
            self._next_release = loop.time() + _RELEASE_SECONDS
            loop.call_at(self._next_release, release_freed_memory)


def _document(name: str, calls: list[ModelCall], reward: float | None) -> Json:
    opened = count_branches(calls)
    return {
        "format": 1,
        "id": name,
        "reward": reward,
        "extended": len(calls) - opened,
        "opened": opened,
        "calls": [
            {
                "parent": call.parent,
                "prompt_token_ids": prompt,
                "completion_token_ids": call.completion_token_ids,
                "logprobs": call.logprobs,
                "truncated": call.truncated,
            }
            for call, prompt in zip(calls, build_prompts(calls), strict=True)
        ],
    }
