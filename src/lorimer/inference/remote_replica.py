"""This module samples tokens from one model server, by the completions route of vLLM or `lorimer engine`."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import aiohttp
import numpy as np
import orjson

from lorimer.core.errors import InfrastructureError, WeightsChangedError
from lorimer.core.seeds import derive_seed
from lorimer.inference.cache_size import CacheSize
from lorimer.inference.engine import Generation, Sampling
from lorimer.inference.images import IMAGES_FIELD, format_images
from lorimer.inference.routing import ROUTING_FIELD, START_FIELD, join_routing
from lorimer.inference.weight_sync import MARK_HEADER, VERSION_HEADER

if TYPE_CHECKING:
    from lorimer.inference.remote import RemoteEngine

# A harness that sees an error changes its history, so a call waits out an engine's restart instead.
_RETRY_DELAYS_SECONDS = (0.25, 1, 4, 16, 30)
# Another replica has to compute the prefix again, so a call first tries its own this many more times.
_RETRIES_BEFORE_MOVING = 2
_MAX_FAILING_REPLICAS = 3
_REPLY_TIMEOUT_SECONDS = 1800
_PROMPT_ECHO = b'"prompt_token_ids":['
# Left out, these would come from the model's generation config, and change the distribution sampled.
_PLAIN_SAMPLING = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


class ReplicaLost(InfrastructureError):
    """A replica has been left out, and the call should go to another.

    If that replica had answered the call with an error, the error is this one's cause.
    """


class _NoResponse(InfrastructureError):
    """The engine could not be reached, or did not reply in time."""


class _ErrorResponse(InfrastructureError):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"the engine answered {status}: {body[:300].decode(errors='replace')}")
        self.status = status


class MoveLimit:
    """A MoveLimit ends a call that one replica after another answers with an error.

    Such replicas still list their model, so they soon rejoin, and the call would go round them for ever.
    """

    def __init__(self) -> None:
        self._failures = 0

    def note_loss(self, loss: ReplicaLost) -> None:
        """Return if the call may move to another replica, and otherwise raise the last error that it got."""
        error = loss.__cause__
        if isinstance(error, _ErrorResponse) and error.status >= 500:
            self._failures += 1
            if self._failures == _MAX_FAILING_REPLICAS:
                raise InfrastructureError(str(error)) from error


class RemoteReplica:
    """A RemoteReplica samples from one of an engine's model servers. `model_card` is its /v1/models entry."""

    def __init__(
        self, engine: "RemoteEngine", url: str, model_card: Any, cache_size: CacheSize | None
    ) -> None:
        self.url = url
        self.longest_context: int | None = model_card.get("max_model_len")
        self.model = str(model_card["id"])
        # A plain vLLM would ignore the field with the images, and sample from their placeholders.
        self.takes_images = bool(model_card.get("takes_images"))
        self.cache_size = cache_size
        self._engine = engine
        self._deadlines: set[asyncio.Timeout] = set()  # There is one for each request in flight.
        # This is set once the retries have run out, and cleared when the server answers again.
        self.outage: InfrastructureError | None = None
        self._constant_fields = {
            "model": model_card["id"],
            "stop_token_ids": sorted(engine.stop_tokens),
            "logprobs": 0,
            "return_token_ids": True,
            **_PLAIN_SAMPLING,
        }

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
        """Sample a reply. If a weight sync interrupts it, the rest is sampled with the new weights."""
        generation = Generation([], [], [])
        routing_parts: list[str | None] = []
        while True:
            request = self._encode_request(prompt, sampling, generation.tokens)
            response, version = await self._post("/v1/completions", request)
            try:
                completion = orjson.loads(_strip_prompt_echo(response))
                choice = completion["choices"][0]
                was_interrupted = choice.get("finish_reason") == "abort"
                tokens = list(choice["token_ids"])
                if tokens:
                    generation.logprobs.extend(choice["logprobs"]["token_logprobs"])
                if tokens and sampling.routing_start is not None:
                    routing_parts.append(choice.get(ROUTING_FIELD))
            except (ValueError, LookupError, TypeError) as error:
                raise InfrastructureError("the engine's answer lacks token ids or logprobs") from error

            if tokens:
                generation = _add_cache_use(generation, completion.get("usage") or {})
            generation.tokens.extend(tokens)
            if version is not None:
                generation.versions.extend([int(version)] * len(tokens))
            if not was_interrupted or len(generation.tokens) == sampling.max_tokens:
                return replace(generation, routing=join_routing(routing_parts))
            if version is None and not tokens:
                raise InfrastructureError("the engine gave up a reply")

    async def tokenize(self, text: str) -> list[int] | None:
        """Return the server's token ids for a text, or None if it has no route for that."""
        request = orjson.dumps({"model": self.model, "prompt": text, "add_special_tokens": False})
        try:
            response, _ = await self._post("/tokenize", request)
            return list(orjson.loads(response)["tokens"])
        except (_ErrorResponse, ValueError, LookupError, TypeError):
            return None

    def abandon_requests(self) -> None:
        """Stop waiting for the replies in flight. A machine that has gone closes no connection."""
        while self._deadlines:
            deadline = self._deadlines.pop()
            if not deadline.expired():
                deadline.reschedule(0)

    def _encode_request(self, prompt: Sequence[int], sampling: Sampling, sampled: list[int]) -> bytes:
        """Return a request for the rest of a reply, of which the tokens `sampled` exist already."""
        fields = {
            "prompt": np.asarray([*prompt, *sampled] if sampled else prompt),
            "max_tokens": sampling.max_tokens - len(sampled),
            "temperature": sampling.temperature,
            "seed": derive_seed(sampling.seed, len(sampled)) if sampled else sampling.seed,
        }
        if sampling.routing_start is not None:
            fields[START_FIELD] = len(prompt) + len(sampled) - 1 if sampled else sampling.routing_start
        if sampling.images:
            if not self.takes_images:
                raise InfrastructureError(f"the model server at {self.url} takes no images")
            fields[IMAGES_FIELD] = format_images(sampling.images)
        return orjson.dumps(self._constant_fields | fields, option=orjson.OPT_SERIALIZE_NUMPY)

    async def _post(self, route: str, request: bytes) -> tuple[bytes, str | None]:
        """Return the response's body and its weight version, retrying transient failures.

        Once one call has run out of retries, the others try only once, until the server is back.
        """
        # This is a plain loop, because tenacity would leave garbage for the cycle collector at every call.
        retries = 0
        error_response = None
        while self in self._engine.replicas:
            try:
                return await self._post_once(route, request)
            except WeightsChangedError:
                if not self._engine.leave_out(self):
                    raise
            except InfrastructureError as error:
                if not _is_transient(error):
                    raise
                if isinstance(error, _ErrorResponse):
                    error_response = error
                may_move = retries >= _RETRIES_BEFORE_MOVING or self not in self._engine.replicas
                if may_move and self._engine.leave_out(self):
                    break
                if self.outage or retries == len(_RETRY_DELAYS_SECONDS):
                    self.outage = error
                    raise
                await asyncio.sleep(_RETRY_DELAYS_SECONDS[retries])
                retries += 1
        raise ReplicaLost(f"the model server at {self.url} was lost") from error_response

    async def _post_once(self, route: str, request: bytes) -> tuple[bytes, str | None]:
        min_version = self._engine.min_version
        try:
            async with asyncio.timeout(_REPLY_TIMEOUT_SECONDS) as deadline:
                self._deadlines.add(deadline)
                try:
                    async with self._engine.http.post(self.url + route, data=request) as response:
                        body = await response.read()
                finally:
                    self._deadlines.discard(deadline)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _NoResponse(f"the engine did not answer: {str(error) or 'it timed out'}") from error

        if not response.ok:
            raise _ErrorResponse(response.status, body)
        mark = self._engine.mark
        if mark and response.headers.get(MARK_HEADER, mark) != mark:
            raise WeightsChangedError(
                f"the model server at {self.url} has been restarted, or given other weights"
            )
        version = response.headers.get(VERSION_HEADER)
        if version is not None and int(version) < min_version:
            raise WeightsChangedError(f"the model server at {self.url} has missed an update of the weights")
        self.outage = None
        return body, version


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, _ErrorResponse):
        return error.status >= 500 or error.status == 429
    return isinstance(error, _NoResponse)


def _add_cache_use(generation: Generation, usage: Any) -> Generation:
    """Count what a response says about the prefix cache. A plain vLLM says nothing unless it is told to."""
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    if cached_tokens is None:
        return generation
    return replace(
        generation,
        cache_queries=generation.cache_queries + usage["prompt_tokens"],
        cache_hits=generation.cache_hits + cached_tokens,
    )


def _strip_prompt_echo(response: bytes) -> bytes:
    """Empty the array in which vLLM repeats the prompt. It is nearly all there is to parse in a long call."""
    start = response.find(_PROMPT_ECHO)
    if start < 0:
        return response
    return response[: start + len(_PROMPT_ECHO)] + response[response.index(b"]", start) :]
