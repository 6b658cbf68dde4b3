"""This module holds a model server's routes: completions as vLLM gives them, and weight sync.

A weight sync first interrupts the replies in flight, and their clients then ask for the rest. So each
response comes from one weight version, and no cached prefix outlives its weights. If the trainer has
announced a weight check, the replies wait until it has accepted the weights. vLLM's own routes for changing
weights take no key, so vLLM listens on loopback only, behind this server.
"""

import asyncio
import hmac
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Protocol

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, Field, NonNegativeInt

from lorimer.core.errors import Damaged, InputError, LorimerError
from lorimer.core.http import get_bearer_token, hash_key, json_response
from lorimer.inference.cache_size import CacheSize
from lorimer.inference.engine import MODEL_NAME
from lorimer.inference.weight_sync import MARK_HEADER, VERSION_HEADER, WeightsRef
from lorimer.metrics import engine as metrics
from lorimer.model.loading.source import locate_model
from lorimer.store.checksums import verify_checksums
from lorimer.store.locations import fetch_folder, release_folder

_INTERRUPT_INTERVAL_SECONDS = 0.05
# A request holds all the images of its prompt.
_MAX_BODY_BYTES = 4 << 30


class _ScoreRequest(BaseModel):
    version: int
    passages: list[Annotated[list[NonNegativeInt], Field(min_length=2)]]


class Backend(Protocol):
    """A Backend holds the weights of a model server, and does its sampling."""

    longest_context: int
    cache_size: CacheSize | None
    takes_images: bool

    async def complete(self, body: bytes) -> web.Response:
        """Answer a request to vLLM's /v1/completions, which may also have the field of `images.py`."""

    async def score(self, tokens: list[int]) -> list[float]:
        """Return the logprob of each token but the first, at a temperature of 1, without the prefix cache."""

    async def erase_weights(self) -> None:
        """Spoil the model's weights, so that a tensor which the next update misses cannot go unnoticed."""

    async def interrupt(self) -> None:
        """End the replies in flight with the tokens that they have, and with the finish reason "abort"."""

    async def load(self, model: Path | None, adapter: Path | None) -> None:
        """Load weights, after which nothing that was computed before is used again.

        Without a `model`, the present one stays. Without an `adapter`, any adapter is taken off.
        """

    async def run_transfer_phase(self, phase: str, body: bytes) -> Any:
        """Run one phase of receiving weights straight from the trainer's GPUs."""


class ModelServer:
    """A ModelServer puts a backend behind HTTP routes that need a key.

    `encode` tokenises text, and `location` names the model that the backend started with. Uploaded files
    wait in the folder `inbox` until they are loaded.
    """

    def __init__(
        self, backend: Backend, encode: Callable[[str], list[int]], location: str, key: str, inbox: Path
    ) -> None:
        self._backend = backend
        self._encode = encode
        self._key_hash = hash_key(key)
        self._inbox = inbox
        # This is None during a weight sync, and after one that failed.
        self._weights: WeightsRef | None = WeightsRef(model=location)
        self._mark = "none"
        self._instance = uuid.uuid4().hex  # This tells a restarted server from the one before it.
        self._load_lock = asyncio.Lock()
        self._is_serving = asyncio.Event()
        self._resume_serving()
        self._requests_in_flight = 0
        # The trainer will check the next update, if that has this version.
        self._version_to_check: int | None = None
        self._awaits_check = False

    def application(self) -> web.Application:
        app = web.Application(
            client_max_size=_MAX_BODY_BYTES, middlewares=[self._check_key_and_format_errors]
        )
        app.router.add_get("/health", self._report_health)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/weights", self._load_weights)
        app.router.add_post("/check/announce", self._announce_check)
        app.router.add_post("/check/score", self._score_passages)
        app.router.add_post("/check/accept", self._accept_weights)
        app.router.add_put("/weights/{name}", self._receive_file)
        app.router.add_post(
            "/transfer/{phase:size|init|start|update|finish|shutdown}", self._transfer_weights
        )
        return app

    @web.middleware
    async def _check_key_and_format_errors(
        self, request: web.Request, handler: Handler
    ) -> web.StreamResponse:
        has_key = hmac.compare_digest(hash_key(get_bearer_token(request)), self._key_hash)
        if request.path != "/health" and not has_key:
            return _make_error_response(401, "the key is wrong; set LORIMER_ENGINE_KEY")
        try:
            return await handler(request)
        except Damaged as error:
            damaged = {"location": error.location, "problem": error.problem}
            return json_response({"error": {"message": str(error), "damaged": damaged}}, 400)
        except (InputError, ValueError, LookupError, TypeError) as error:
            return _make_error_response(400, str(error))
        except (LorimerError, OSError) as error:
            return _make_error_response(500, str(error))

    async def _report_health(self, request: web.Request) -> web.Response:
        return json_response({})

    async def _list_models(self, request: web.Request) -> web.Response:
        location = self._weights.model if self._weights else None
        card = {
            "id": MODEL_NAME,
            "root": location,
            "max_model_len": self._backend.longest_context,
            "cache_size": self._backend.cache_size,
            "takes_images": self._backend.takes_images,
            "mark": self._mark,
            "version": self._weights.version if self._weights else None,
            "awaits_check": self._awaits_check,
            "instance": self._instance,
        }
        return json_response({"object": "list", "data": [card]})

    async def _tokenize(self, request: web.Request) -> web.Response:
        text = orjson.loads(await request.read())["prompt"]
        return json_response({"tokens": self._encode(text)})

    async def _complete(self, request: web.Request) -> web.Response:
        body = await request.read()
        while not self._is_serving.is_set():
            await self._is_serving.wait()

        weights = self._weights
        mark = self._mark
        if weights is None:
            raise LorimerError("its weights did not load")

        self._requests_in_flight += 1
        try:
            response = await self._backend.complete(body)
        finally:
            self._requests_in_flight -= 1

        response.headers[MARK_HEADER] = mark
        if weights.version is not None:
            response.headers[VERSION_HEADER] = str(weights.version)
        return response

    async def _receive_file(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise ValueError(f"{name!r} is not a plain file name")

        self._inbox.mkdir(exist_ok=True)
        with (self._inbox / name).open("wb") as file:
            async for chunk in request.content.iter_any():
                file.write(chunk)
        return json_response({})

    async def _load_weights(self, request: web.Request) -> web.Response:
        weights = WeightsRef.model_validate_json(await request.read())
        async with self._load_lock:
            awaits_check = False
            try:
                model, adapter = await asyncio.to_thread(self._fetch_weights, weights)
                await self._stop_serving()
                is_checked = weights.version is not None and weights.version == self._version_to_check
                if model and is_checked:
                    await self._backend.erase_weights()
                await self._backend.load(model, adapter)
                self._weights = weights
                self._mark = weights.mark or self._mark
                awaits_check = is_checked
            finally:
                self._end_update(awaits_check)
                for location in filter(None, (weights.model, weights.adapter)):
                    release_folder(location)
                shutil.rmtree(self._inbox, ignore_errors=True)
        return json_response({})

    def _fetch_weights(self, weights: WeightsRef) -> tuple[Path | None, Path | None]:
        """Return the local folders of the model and the adapter. The model's is None if it is kept."""
        adapter = None
        if weights.adapter:
            adapter = verify_checksums(fetch_folder(weights.adapter), weights.adapter)

        has_model = self._weights is not None and self._weights.model == weights.model
        if weights.keeps_model and has_model:
            return None, adapter
        return locate_model(weights.model or str(self._inbox), weights.revision), adapter

    async def _transfer_weights(self, request: web.Request) -> web.Response:
        """Run one phase of a transfer from the trainer's GPUs. Nothing is sampled from start to finish."""
        phase = request.match_info["phase"]
        body = await request.read()
        if phase == "start":
            await self._stop_serving()

        try:
            if phase == "start" and self._version_to_check is not None:
                await self._backend.erase_weights()
            result = await self._backend.run_transfer_phase(phase, body)
        except BaseException:
            self._end_update(awaits_check=False)
            raise

        if phase == "finish":
            self._weights = WeightsRef(model=None, version=int(orjson.loads(body)["weight_version"]))
            self._end_update(awaits_check=self._weights.version == self._version_to_check)
        return json_response(result)

    def _end_update(self, awaits_check: bool) -> None:
        self._version_to_check = None
        self._awaits_check = awaits_check
        if not awaits_check:
            self._resume_serving()

    async def _announce_check(self, request: web.Request) -> web.Response:
        self._version_to_check = int(orjson.loads(await request.read())["version"])
        return json_response({})

    async def _score_passages(self, request: web.Request) -> web.Response:
        """Score passages one at a time. How a GPU rounds depends on what else is in a batch."""
        body = _ScoreRequest.model_validate_json(await request.read())
        logprobs = []
        async with self._load_lock:
            if self._weights is None or self._weights.version != body.version:
                raise LorimerError("it has been restarted, or given other weights")
            for passage in body.passages:
                logprobs += await self._backend.score(passage)
        return json_response({"logprobs": logprobs})

    async def _accept_weights(self, request: web.Request) -> web.Response:
        if self._weights is not None:  # or else another update has begun
            self._awaits_check = False
            self._resume_serving()
        return json_response({})

    def _resume_serving(self) -> None:
        self._is_serving.set()
        metrics.STATE.set(serving=self._weights is not None)
        if self._weights and self._weights.version is not None:
            metrics.STATE.set(weight_version=self._weights.version)

    async def _stop_serving(self) -> None:
        """Hold back new completions, and interrupt those in flight."""
        self._is_serving.clear()
        metrics.STATE.set(serving=0)
        # One interruption is not enough, because a request may still be on its way to the backend.
        while self._requests_in_flight:
            await self._backend.interrupt()
            await asyncio.sleep(_INTERRUPT_INTERVAL_SECONDS)
        self._weights = None


def _make_error_response(status: int, message: str) -> web.Response:
    return json_response({"error": {"message": message}}, status)
