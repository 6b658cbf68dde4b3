"""A model server: completions as vLLM gives them, and routes for changing its weights.

A change first cuts short the replies in flight, which their callers then go on with. So every answer
is of one version, and no cached prefix outlives its weights. vLLM's own routes for that take no key,
so they stay on loopback.
"""

import asyncio
import hmac
import re
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Protocol

import orjson
from aiohttp import web

from lorimer.core.errors import Damaged, InputError, LorimerError
from lorimer.core.http import MAX_BODY_BYTES, get_bearer_token, hash_key, json_response
from lorimer.inference.engine import MODEL_NAME
from lorimer.inference.weight_sync import MARK_HEADER, VERSION_HEADER, WeightsRef
from lorimer.model.loading.source import locate_model
from lorimer.store.checksums import verify_checksums
from lorimer.store.locations import fetch_folder, release_folder

_INTERRUPT_SECONDS = 0.05


class Backend(Protocol):
    longest_context: int

    async def complete(self, body: bytes) -> web.Response: ...

    async def interrupt(self) -> None:
        """Replies in flight end with what they have, and the reason "abort"."""

    async def load(self, model: Path | None, adapter: Path | None) -> None:
        """None keeps the model, and takes any adapter off. Nothing computed before is used again."""

    async def receive(self, stage: str, body: bytes) -> Any:
        """One stage of taking weights from the trainer's GPUs."""


class ModelServer:
    """Files that it is sent wait in `inbox`."""

    def __init__(
        self, backend: Backend, encode: Callable[[str], list[int]], location: str, key: str, inbox: Path
    ) -> None:
        self._backend, self._encode, self._key, self._inbox = backend, encode, hash_key(key), inbox
        self._weights: WeightsRef | None = WeightsRef(model=location)  # None after a change that failed
        self._changing = asyncio.Lock()
        self._is_open = asyncio.Event()
        self._is_open.set()
        self._in_flight, self._mark = 0, "none"

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self._guard])
        application.router.add_get("/health", self._health)
        application.router.add_get("/v1/models", self._models)
        application.router.add_post("/v1/completions", self._complete)
        application.router.add_post("/tokenize", self._tokenize)
        application.router.add_post("/weights", self._load)
        application.router.add_put("/weights/{name}", self._take_file)
        application.router.add_post(
            "/transfer/{stage:size|init|start|update|finish|shutdown}", self._transfer
        )
        return application

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        if request.path != "/health" and not hmac.compare_digest(
            hash_key(get_bearer_token(request)), self._key
        ):
            return _error(401, "the key is wrong; set LORIMER_ENGINE_KEY")
        try:
            return await handler(request)
        except Damaged as error:
            damaged = {"location": error.location, "problem": error.problem}
            return json_response({"error": {"message": str(error), "damaged": damaged}}, 400)
        except (InputError, ValueError, LookupError, TypeError) as error:
            return _error(400, str(error))
        except (LorimerError, OSError) as error:
            return _error(500, str(error))

    async def _health(self, request: web.Request) -> web.Response:
        return json_response({})

    async def _models(self, request: web.Request) -> web.Response:
        root = self._weights and self._weights.model
        card = {"id": MODEL_NAME, "root": root, "max_model_len": self._backend.longest_context}
        return json_response({"object": "list", "data": [card]})

    async def _tokenize(self, request: web.Request) -> web.Response:
        return json_response({"tokens": self._encode(orjson.loads(await request.read())["prompt"])})

    async def _complete(self, request: web.Request) -> web.Response:
        body = await request.read()
        while not self._is_open.is_set():
            await self._is_open.wait()
        if (weights := self._weights) is None:
            raise LorimerError("its weights did not load")
        self._in_flight += 1
        try:
            mark, response = self._mark, await self._backend.complete(body)
        finally:
            self._in_flight -= 1
        response.headers[MARK_HEADER] = mark
        if weights.version is not None:
            response.headers[VERSION_HEADER] = str(weights.version)
        return response

    async def _take_file(self, request: web.Request) -> web.Response:
        if not re.fullmatch(r"\w[\w.-]*", name := request.match_info["name"]):
            raise ValueError(f"{name!r} is not a plain file name")
        self._inbox.mkdir(exist_ok=True)
        with (self._inbox / name).open("wb") as file:
            async for chunk in request.content.iter_any():
                file.write(chunk)
        return json_response({})

    async def _load(self, request: web.Request) -> web.Response:
        wanted = WeightsRef.model_validate_json(await request.read())
        async with self._changing:
            try:
                model, adapter = await asyncio.to_thread(self._fetch, wanted)
                await self._close()
                await self._backend.load(model, adapter)
                self._weights, self._mark = wanted, wanted.mark or self._mark
            finally:
                self._is_open.set()
                for location in filter(None, (wanted.model, wanted.adapter)):
                    release_folder(location)
                shutil.rmtree(self._inbox, ignore_errors=True)
        return json_response({})

    def _fetch(self, wanted: WeightsRef) -> tuple[Path | None, Path | None]:
        adapter = verify_checksums(fetch_folder(wanted.adapter), wanted.adapter) if wanted.adapter else None
        if wanted.keeps_model and self._weights and wanted.model == self._weights.model:
            return None, adapter
        return locate_model(wanted.model or str(self._inbox), wanted.revision), adapter

    async def _transfer(self, request: web.Request) -> web.Response:
        stage, body = request.match_info["stage"], await request.read()
        if stage == "start":
            await self._close()
        try:
            answer = await self._backend.receive(stage, body)
        except BaseException:
            self._is_open.set()
            raise
        if stage == "finish":
            self._weights = WeightsRef(model=None, version=int(orjson.loads(body)["weight_version"]))
            self._is_open.set()
        return json_response(answer)

    async def _close(self) -> None:
        """It interrupts again and again, since a request may be on its way to the backend."""
        self._is_open.clear()
        while self._in_flight:
            await self._backend.interrupt()
            await asyncio.sleep(_INTERRUPT_SECONDS)
        self._weights = None


def _error(status: int, message: str) -> web.Response:
    return json_response({"error": {"message": message}}, status)
