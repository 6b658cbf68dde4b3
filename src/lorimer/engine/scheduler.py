"""Continuous batching over a prefix tree: a node is computed once, whoever asks for it."""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lorimer.engine.base import Generation, Sampling
from lorimer.model.attention import KeyValuePool, tree_logits
from lorimer.model.tree import Span, TokenTree

# Bounds the activations of one pass; longer prompts are read over several.
_TOKENS_PER_PASS = 768


@dataclass(eq=False)
class Request:
    tokens: list[int]
    sampling: Sampling
    path: list[int] = field(default_factory=list)
    generation: Generation = field(default_factory=lambda: Generation([], []))

    def __post_init__(self) -> None:
        # A generator of its own makes a reply independent of what else is in the batch.
        self.rng = random.Random(self.sampling.seed)
        self.longest = len(self.tokens) + self.sampling.max_tokens

    @property
    def nodes_to_come(self) -> int:
        return self.longest - len(self.path)


class Scheduler:
    """Holds a cache, so it serves one version of the weights only."""

    def __init__(self, model: PreTrainedModel, stop_tokens: frozenset[int], cache_tokens: int) -> None:
        self.waiting: deque[Request] = deque()
        self.tokens_computed = 0
        self._running: list[Request] = []
        self._model = model
        self._stop_tokens = stop_tokens
        self._capacity = cache_tokens
        self._tree = TokenTree()
        self._pool = KeyValuePool(cache_tokens)

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """One forward pass. Returns the requests that it finished."""
        self._admit()
        spans, ready = self._next_work()
        wanted = list(dict.fromkeys(request.path[-1] for request in ready))
        logits = tree_logits(self._model, self._tree, spans, wanted, self._pool)
        self.tokens_computed += sum(span.fresh for span in spans)
        if ready:
            row_of = {node: row for row, node in enumerate(wanted)}
            _sample(ready, [logits[row_of[request.path[-1]]] for request in ready])
        finished = [
            request
            for request in ready
            if request.tokens[-1] in self._stop_tokens or len(request.tokens) == request.longest
        ]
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

    def _next_work(self) -> tuple[list[Span], list[Request]]:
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
                scheduled.update(spans[-1].fresh_nodes)
        return spans, ready


def _sample(requests: Sequence[Request], logits: Sequence[Tensor]) -> None:
    """Append one token to each request, by inverting its distribution at one uniform draw."""
    distributions: dict[tuple[int, float], tuple[Tensor, Tensor]] = {}
    for request, row in zip(requests, logits, strict=True):
        key = (request.path[-1], request.sampling.temperature)
        if key not in distributions:
            logprobs = (row / request.sampling.temperature).log_softmax(-1)
            distributions[key] = logprobs, logprobs.exp().cumsum(-1, dtype=torch.float64)
        logprobs, cumulative = distributions[key]
        draw = request.rng.random() * cumulative[-1]
        token = min(int(torch.searchsorted(cumulative, draw, right=True)), len(row) - 1)
        request.tokens.append(token)
        request.generation.tokens.append(token)
        request.generation.logprobs.append(float(logprobs[token]))
