"""This module builds the two HTTP applications of `lorimer serve`.

With the episode application, a user's own trainer opens, reads and finishes episodes. The plain application
is an ordinary model endpoint, with one key and no records.
"""

import asyncio
import secrets
import uuid
from dataclasses import asdict, dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from lorimer.core.http import MAX_BODY_BYTES, Json, get_bearer_token, hash_key, json_response
from lorimer.core.images import Image
from lorimer.core.memory import release_freed_memory
from lorimer.core.records.calls import ModelCall, count_branches
from lorimer.gateway.apis.base import ApiError
from lorimer.gateway.apis.parsing import Fields
from lorimer.gateway.apis.registry import WIRE_APIS
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.recording import Recording
from lorimer.gateway.router import Router, Session, describe_error, make_error_response, read_body
from lorimer.metrics.gateway import finish_episode, start_episode

_MEMORY_RELEASE_SECONDS = 1
_WRONG_ADMIN_KEY = ApiError(401, "invalid_api_key", "send LORIMER_ADMIN_KEY as a bearer token")


def create_episode_app(gateway: Gateway, admin_key: str, keep_finished: int) -> web.Application:
    """Return an application with the model routes and the /episodes routes, which need `admin_key`."""
    router = Router()
    episodes = _EpisodeRoutes(gateway, router, keep_finished)

    def require_admin_key(handler: Handler) -> Handler:
        async def check_and_handle(request: web.Request) -> web.StreamResponse:
            if not secrets.compare_digest(hash_key(get_bearer_token(request)), hash_key(admin_key)):
                return make_error_response(request, _WRONG_ADMIN_KEY)
            return await handler(request)

        return check_and_handle

    app = _create_app(router)
    app.router.add_post("/episodes", require_admin_key(episodes.open))
    app.router.add_get("/episodes/{id}", require_admin_key(episodes.read))
    app.router.add_post("/episodes/{id}/finish", require_admin_key(episodes.finish))
    return app


def create_plain_app(gateway: Gateway, key: str, model: str) -> web.Application:
    """Return an application that answers model calls from whoever has `key`."""
    router = Router()
    router.add_shared_key(key, lambda: gateway.open_episode(secrets.randbits(63)))

    async def list_models(request: web.Request) -> web.Response:
        card = {"id": model, "object": "model", "created": 0, "owned_by": "lorimer"}
        return json_response({"object": "list", "data": [card]})

    app = _create_app(router)
    app.router.add_get("/v1/models", list_models)
    return app


def _create_app(router: Router) -> web.Application:
    """Return an application that hands the router every path for which it has no route of its own."""

    @web.middleware
    async def dispatch(request: web.Request, handler: Handler) -> web.StreamResponse:
        if isinstance(request.match_info.http_exception, web.HTTPNotFound):
            return await router(request)
        try:
            return await handler(request)
        except Exception as error:
            return make_error_response(request, describe_error(request, error))

    async def report_health(request: web.Request) -> web.Response:
        return json_response({"status": "ready"})

    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[dispatch])
    app.router.add_get("/health", report_health)
    # The middleware would pass these calls on too, but aiohttp is slow with a path that it does not know.
    for api in WIRE_APIS:
        for route in api.routes:
            app.router.add_post(f"/{{path:{route.path.removeprefix('/')}}}", router.__call__)
    return app


@dataclass(frozen=True)
class _OpenEpisode:
    recording: Recording
    key: str
    started: float


@dataclass(frozen=True)
class _Record:
    calls: list[ModelCall]
    images: dict[str, Image]
    reward: float | None

    @classmethod
    def of(cls, recording: Recording, reward: float | None) -> "_Record":
        return cls(recording.calls, recording.images, reward)


class _EpisodeRoutes:
    """This class handles the /episodes routes, and keeps the last `keep_finished` records readable."""

    def __init__(self, gateway: Gateway, router: Router, keep_finished: int) -> None:
        self._gateway = gateway
        self._router = router
        self._keep_finished = keep_finished
        self._open: dict[str, _OpenEpisode] = {}
        self._finished: dict[str, _Record] = {}
        self._next_memory_release = 0.0

    async def open(self, request: web.Request) -> web.Response:
        seed = None
        if request.can_read_body:
            seed = Fields.parse(await read_body(request)).get("seed", int)

        recording = self._gateway.open_episode(secrets.randbits(63) if seed is None else seed)
        episode_id = uuid.uuid4().hex
        key = self._router.open_session(Session(recording))
        self._open[episode_id] = _OpenEpisode(recording, key, start_episode())
        return json_response({"id": episode_id, "api_key": key})

    async def read(self, request: web.Request) -> web.Response:
        episode_id = request.match_info["id"]
        if episode_id in self._open:
            record = _Record.of(self._open[episode_id].recording, reward=None)
            return json_response(_format_record(episode_id, record))
        if episode_id in self._finished:
            return json_response(_format_record(episode_id, self._finished[episode_id]))

        message = f"there is no such episode; only the last {self._keep_finished} finished ones are kept"
        return make_error_response(request, ApiError(404, "not_found", message))

    async def finish(self, request: web.Request) -> web.Response:
        """End an episode and return its record. A retry with the same reward gets the same answer."""
        episode_id = request.match_info["id"]
        body = Fields.parse(await read_body(request))
        reward = body.values.get("reward")
        if isinstance(reward, bool) or not isinstance(reward, int | float):
            raise body.make_error("reward", "expected a finite number")

        if episode_id in self._finished and self._finished[episode_id].reward != reward:
            conflict = ApiError(409, "invalid_request", "this episode has finished with another reward")
            return make_error_response(request, conflict)
        if episode_id not in self._open:
            return await self.read(request)

        episode = self._open.pop(episode_id)
        self._router.close_session(episode.key)
        finish_episode(reward >= 1, episode.started)
        finished = _Record.of(episode.recording, float(reward))
        self._finished[episode_id] = finished
        if len(self._finished) > self._keep_finished:
            oldest_id = next(iter(self._finished))
            del self._finished[oldest_id]

        self._schedule_memory_release()
        return json_response(_format_record(episode_id, finished))

    def _schedule_memory_release(self) -> None:
        """Return freed memory to the system soon, unless that is already scheduled."""
        loop = asyncio.get_running_loop()
        if loop.time() >= self._next_memory_release:
            self._next_memory_release = loop.time() + _MEMORY_RELEASE_SECONDS
            loop.call_at(self._next_memory_release, release_freed_memory)


def _format_record(episode_id: str, record: _Record) -> Json:
    """Return an episode's record. It leaves out whole prompts, which would grow with the turns squared."""
    branch_count = count_branches(record.calls)
    formatted: Json = {
        "format": 2,
        "id": episode_id,
        "reward": record.reward,
        "extended": len(record.calls) - branch_count,
        "opened": branch_count,
        "calls": [_format_call(call) for call in record.calls],
    }
    if record.images:
        formatted["images"] = {name: image.encode_data_url() for name, image in record.images.items()}
    return formatted


def _format_call(call: ModelCall) -> Json:
    formatted: Json = {
        "parent": call.parent,
        "added_token_ids": call.added_token_ids,
        "completion_token_ids": call.completion_token_ids,
        "logprobs": call.logprobs,
        "truncated": call.truncated,
    }
    if call.images:
        formatted["images"] = [asdict(place) for place in call.images]
    return formatted
