"""The embedded engine as a model server's backend."""

import gc
from pathlib import Path
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from lorimer.core.errors import InputError, LorimerError
from lorimer.core.http import json_response
from lorimer.inference.embedded.engine import EmbeddedEngine
from lorimer.inference.engine import Sampling
from lorimer.inference.settings import BackendOptions
from lorimer.model.policy import Policy
from lorimer.model.thread import call_on_model_thread


class _Completion(BaseModel):
    prompt: list[NonNegativeInt] = Field(min_length=1)
    max_tokens: PositiveInt
    temperature: PositiveFloat = 1.0
    seed: int = 0


class _Loaded:
    def __init__(self, folder: Path, options: BackendOptions) -> None:
        self._cache_tokens, self._has_adapter = options.cache_tokens, False
        self.policy = Policy(folder, options.context_tokens, options.precision)
        self.engine = EmbeddedEngine(self.policy, self._cache_tokens)

    def adapt(self, adapter: Path | None) -> None:
        if adapter or self._has_adapter:
            from lorimer.model.adapters import load_adapter

            load_adapter(self.policy, adapter)
            self._has_adapter = True
        self.engine = EmbeddedEngine(self.policy, self._cache_tokens)


class EmbeddedBackend:
    def __init__(self, folder: Path, options: BackendOptions) -> None:
        self._options = options
        self._loaded: _Loaded | None = _Loaded(folder, options)
        self.longest_context = options.clamp_context(self._loaded.policy.longest_context)

    async def complete(self, body: bytes) -> web.Response:
        asked, loaded = _Completion.model_validate_json(body), self._present()
        vocabulary = len(loaded.policy.model.get_input_embeddings().weight)  # type: ignore[arg-type]
        # It would fail the whole batch that it is in.
        if max(asked.prompt) >= vocabulary or len(asked.prompt) + asked.max_tokens > self.longest_context:
            raise ValueError(f"the prompt is not of this model's tokens, or is over {self.longest_context}")
        said = await loaded.engine.generate(
            asked.prompt, Sampling(asked.max_tokens, asked.temperature, asked.seed)
        )
        has_stopped = bool(loaded.policy.stop_tokens.intersection(said.tokens[-1:]))
        reason = "stop" if has_stopped else "length" if len(said.tokens) == asked.max_tokens else "abort"
        choice = {
            "token_ids": said.tokens,
            "logprobs": {"token_logprobs": said.logprobs},
            "finish_reason": reason,
        }
        return json_response({"choices": [choice]})

    async def interrupt(self) -> None:
        self._present().engine.interrupt()

    async def load(self, model: Path | None, adapter: Path | None) -> None:
        await call_on_model_thread(lambda: self._take(model, adapter))

    async def receive(self, stage: str, body: bytes) -> Any:
        raise InputError("only vLLM takes weights from GPUs")

    def _take(self, model: Path | None, adapter: Path | None) -> None:
        if model:
            self._loaded = None  # two models may not fit
            gc.collect()
            self._loaded = _Loaded(model, self._options)
        self._present().adapt(adapter)

    def _present(self) -> _Loaded:
        if self._loaded is None:
            raise LorimerError("its weights did not load")
        return self._loaded
