"""Sampling from a model that cannot share prefixes: each reply has a cache of the model's own kind."""

from collections import deque
from typing import Any

import torch
from transformers import PreTrainedModel

from lorimer.inference.requests import Request, sample

_CACHE_NAMES = ("past_key_values", "cache_params", "cache")


class ChainScheduler:
    """One reply at a time, so it is slow. vLLM serves these models well."""

    def __init__(self, model: PreTrainedModel, stop_tokens: frozenset[int], cache_tokens: int) -> None:
        self.waiting: deque[Request] = deque()
        self.tokens_computed = 0
        self._model, self._stop_tokens = model, stop_tokens
        self._cache: dict[str, Any] = {}

    @torch.inference_mode()
    def step(self) -> list[Request]:
        request = self.waiting[0]
        fresh = request.tokens[-1:] if self._cache else request.tokens
        tokens = torch.tensor([fresh], device=self._model.device)
        output = self._model(input_ids=tokens, use_cache=True, logits_to_keep=1, **self._cache)
        self._cache = {name: output[name] for name in _CACHE_NAMES if name in output}
        self.tokens_computed += len(fresh)
        sample([request], output.logits[0, -1:].float(), [0])
        if not request.is_finished(self._stop_tokens):
            return []
        self._cache = {}
        return [self.waiting.popleft()]
