"""This module lets the embedded engine serve as a model server's backend."""

import asyncio
import gc
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from lorimer.core.errors import InputError, LorimerError
from lorimer.core.http import json_response
from lorimer.inference.embedded.engine import EmbeddedEngine
from lorimer.inference.embedded.scoring import score_tokens
from lorimer.inference.engine import Sampling
from lorimer.inference.images import IMAGES_FIELD, parse_images
from lorimer.inference.routing import ROUTING_FIELD, START_FIELD, format_routing
from lorimer.inference.settings import BackendOptions
from lorimer.model.policy import Policy
from lorimer.model.thread import call_on_model_thread


class _CompletionRequest(BaseModel):
    prompt: list[NonNegativeInt] = Field(min_length=1)
    max_tokens: PositiveInt
    temperature: PositiveFloat = 1.0
    seed: int = 0
    routing_start: NonNegativeInt | None = Field(default=None, validation_alias=START_FIELD)
    images: Any = Field(default=None, validation_alias=IMAGES_FIELD)


class _LoadedModel:
    def __init__(self, folder: Path, options: BackendOptions) -> None:
        self._cache_tokens = options.cache_tokens
        self._has_had_adapter = False
        self.policy = Policy(folder, options.context_tokens, options.precision)
        self.engine = EmbeddedEngine(self.policy, self._cache_tokens)

    def set_adapter(self, adapter: Path | None) -> None:
        """Put an adapter on the model, or take any off, and start again with an empty cache."""
        if adapter or self._has_had_adapter:
            from lorimer.model.adapters import load_adapter

            load_adapter(self.policy, adapter)
            self._has_had_adapter = True
        self.engine = EmbeddedEngine(self.policy, self._cache_tokens)


class EmbeddedBackend:
    """An EmbeddedBackend answers completion requests in vLLM's format, from a model in this process."""

    def __init__(self, folder: Path, options: BackendOptions) -> None:
        self._options = options
        self._model: _LoadedModel | None = _LoadedModel(folder, options)
        self.longest_context = options.clamp_context(self._model.policy.longest_context)
        self.cache_size = self._model.engine.cache_size
        self.takes_images = self._model.engine.takes_images

    async def complete(self, body: bytes) -> web.Response:
        request = _CompletionRequest.model_validate_json(body)
        model = self._require_model()

        # A bad prompt would fail the whole batch that it is in, so it is rejected here.
        vocabulary_size = len(model.policy.model.get_input_embeddings().weight)  # type: ignore[arg-type]
        is_too_long = len(request.prompt) + request.max_tokens > self.longest_context
        if is_too_long or max(request.prompt) >= vocabulary_size:
            raise ValueError(f"the prompt is not of this model's tokens, or is over {self.longest_context}")
        if (request.routing_start or 0) > len(request.prompt):
            raise ValueError(f"{START_FIELD} lies beyond the end of the prompt")

        processor = model.policy.image_processor
        images = await asyncio.to_thread(parse_images, request.images, request.prompt, processor)
        sampling = Sampling(
            request.max_tokens,
            request.temperature,
            request.seed,
            routing_start=request.routing_start,
            images=images,
        )
        generation = await model.engine.generate(request.prompt, sampling)
        if generation.tokens and generation.tokens[-1] in model.policy.stop_tokens:
            finish_reason = "stop"
        elif len(generation.tokens) == request.max_tokens:
            finish_reason = "length"
        else:
            finish_reason = "abort"

        choice = {
            "token_ids": generation.tokens,
            "logprobs": {"token_logprobs": generation.logprobs},
            "finish_reason": finish_reason,
            ROUTING_FIELD: None if generation.routing is None else format_routing(generation.routing),
        }
        usage = {
            "prompt_tokens": generation.cache_queries,
            "prompt_tokens_details": {"cached_tokens": generation.cache_hits},
        }
        return json_response({"choices": [choice], "usage": usage})

    async def score(self, tokens: list[int]) -> list[float]:
        policy = self._require_model().policy
        return await call_on_model_thread(lambda: score_tokens(policy, tokens))

    async def erase_weights(self) -> None:
        pass  # Each update builds a new model, so no old tensor can remain.

    async def interrupt(self) -> None:
        self._require_model().engine.interrupt()

    async def load(self, model: Path | None, adapter: Path | None) -> None:
        await call_on_model_thread(lambda: self._load_weights(model, adapter))

    async def run_transfer_phase(self, phase: str, body: bytes) -> Any:
        raise InputError("only vLLM takes weights from GPUs")

    def _load_weights(self, model: Path | None, adapter: Path | None) -> None:
        if model:
            # Free the old model first, because two may not fit.
            self._model = None
            gc.collect()
            self._model = _LoadedModel(model, self._options)
        self._require_model().set_adapter(adapter)

    def _require_model(self) -> _LoadedModel:
        if self._model is None:
            raise LorimerError("its weights did not load")
        return self._model
