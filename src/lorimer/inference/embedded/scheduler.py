"""Continuous batching over a prefix tree: a node is computed once, whoever asks for it."""

from collections import deque
from typing import Any

import torch
from transformers import PreTrainedModel

from lorimer.inference.embedded.sampling import SamplingRequest, sample
from lorimer.model.attention.cached import KeyValuePool, compute_tree_logits
from lorimer.model.cpu_linear import cache_packed_weights
from lorimer.model.token_tree import Span, TokenTree

_CACHE_NAMES = ("past_key_values", "cache_params", "cache")


class ChainScheduler:
    """One reply at a time, so it is slow. vLLM serves these models well."""

    def __init__(self, model: PreTrainedModel, stop_tokens: frozenset[int], cache_tokens: int) -> None:
        self.waiting: deque[SamplingRequest] = deque()
        self.tokens_computed = 0
        self._model, self._stop_tokens = model, stop_tokens
        self._cache: dict[str, Any] = {}

    @torch.inference_mode()
    def step(self) -> list[SamplingRequest]:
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


# Bounds the activations of one pass; longer prompts are read over several.
_TOKENS_PER_PASS = 768


class Scheduler:
    """Holds a cache, so it serves one version of the weights only."""

    def __init__(self, model: PreTrainedModel, stop_tokens: frozenset[int], cache_tokens: int) -> None:
        self.waiting: deque[SamplingRequest] = deque()
        self.tokens_computed = 0
        self._running: list[SamplingRequest] = []
        self._model = model
        self._stop_tokens = stop_tokens
        self._capacity = cache_tokens
        self._tree = TokenTree()
        self._pool = KeyValuePool(cache_tokens)
        self._layouts: dict[torch.nn.Module, torch.Tensor] = {}

    @torch.inference_mode()
    def step(self) -> list[SamplingRequest]:
        """One forward pass. Returns the requests that it finished."""
        self._admit()
        spans, ready = self._next_work()
        wanted = list(dict.fromkeys(request.path[-1] for request in ready))
        with cache_packed_weights(self._layouts):
            logits = compute_tree_logits(self._model, self._tree, spans, wanted, self._pool)
        self.tokens_computed += sum(span.new_count for span in spans)
        if ready:
            row_of = {node: row for row, node in enumerate(wanted)}
            sample(ready, logits, [row_of[request.path[-1]] for request in ready])
        finished = [request for request in ready if request.is_finished(self._stop_tokens)]
        self._running = [request for request in self._running if request not in finished]
        return finished

    def _admit(self) -> None:
        """Start the waiting requests whose longest reply is sure to fit in the cache."""
        promised = sum(request.nodes_to_come for request in self._running)
        while self.waiting:
            request = self.waiting[0]
            request.path.clear()
            self._tree.follow(request.path, request.tokens)
            promised += request.nodes_to_come
            if len(self._tree) + promised > self._capacity:
                self._tree.keep_only(other.path for other in [*self._running, request])
                if len(self._tree) + promised > self._capacity:
                    return
            self._running.append(self.waiting.popleft())

    def _next_work(self) -> tuple[list[Span], list[SamplingRequest]]:
        """The spans to compute now, and the requests that will then have logits to sample from."""
        self._running.sort(key=lambda request: request.tokens)  # puts shared prefixes side by side
        spans, ready = [], []
        scheduled: set[int] = set()
        for request in self._running:
            room = max(_TOKENS_PER_PASS - len(scheduled), 1)
            if room == 1 and len(request.tokens) - len(request.path) > 1:
                continue
            fresh = self._tree.grow(request.path, request.tokens, room)
            if len(request.path) == len(request.tokens):
                ready.append(request)
                if request.path[-1] not in scheduled:
                    fresh = max(fresh, 1)  # logits are not cached, so a cached last node runs again
            if fresh:
                spans.append(Span(request.path, fresh))
                scheduled.update(spans[-1].new_nodes)
        return spans, ready
