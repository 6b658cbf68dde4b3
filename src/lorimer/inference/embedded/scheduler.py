"""This module decides what each forward pass of the embedded engine computes.

`TreeScheduler` does continuous batching over a prefix tree, so a shared prefix is computed once.
`ChainScheduler` is the slow fallback for models whose attention cannot run over a tree.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from lorimer.core.routing import Routing
from lorimer.inference.embedded.sampling import SamplingRequest, sample_next_tokens
from lorimer.model.attention.cached import KeyValuePool, compute_tree_logits
from lorimer.model.cpu_linear import cache_packed_weights
from lorimer.model.images.inputs import Stretch, describe_pass
from lorimer.model.policy import Policy
from lorimer.model.routers import Routers
from lorimer.model.token_tree import Span, TokenTree

# This bounds the activations of one pass. A longer prompt is read over several passes.
_MAX_TOKENS_PER_PASS = 768
# transformers' models return their cache under one of these names.
_CACHE_NAMES = ("past_key_values", "cache_params", "cache")
# An eviction walks the whole tree, so it frees this share of the cache beyond what is needed at once.
_SPARE_SHARE = 1 / 32


class TreeScheduler:
    """A TreeScheduler samples many replies at once. It holds a cache, so it serves one weight version."""

    def __init__(self, policy: Policy, stop_tokens: frozenset[int], cache_tokens: int) -> None:
        self.waiting: deque[SamplingRequest] = deque()
        self.tokens_computed = 0
        self._running: list[SamplingRequest] = []
        self._policy = policy
        self._stop_tokens = stop_tokens
        self._cache_tokens = cache_tokens
        self._tree = TokenTree()
        # The paths of finished requests, by their last nodes. The least recently used comes first.
        self._idle_paths: dict[int, list[int]] = {}
        self._pool = KeyValuePool(cache_tokens)
        routers = policy.routers
        self._routing_by_node = routers.layout.create_empty_routing(cache_tokens) if routers else None
        self._packed_weights: dict[torch.nn.Module, torch.Tensor] = {}

    @property
    def cached_tokens(self) -> int:
        return len(self._tree)

    @torch.inference_mode()
    def step(self) -> list[SamplingRequest]:
        """Run one forward pass, and return the requests that it finished."""
        self._admit_waiting()
        spans_by_request, ready = self._plan_pass()

        spans = list(spans_by_request.values())
        tokens = []
        stretches = []
        for request, span in spans_by_request.items():
            tokens += request.tokens[span.new_positions.start : span.new_positions.stop]
            stretches.append(Stretch(span.new_positions, request.sampling.images))

        last_nodes = list(dict.fromkeys(request.path[-1] for request in ready))
        new_nodes = [node for span in spans for node in span.new_nodes]
        with (
            _show_images(self._policy, stretches) as positions,
            cache_packed_weights(self._packed_weights),
            _record(self._policy.routers, len(new_nodes)) as routing,
        ):
            logits = compute_tree_logits(self._policy.model, tokens, spans, last_nodes, self._pool, positions)
        self.tokens_computed += len(new_nodes)

        if self._routing_by_node is not None and routing is not None:
            self._routing_by_node[new_nodes] = routing
            for request in ready:
                request.routing_parts.append(self._routing_by_node[request.path[request.unrouted_positions]])

        if ready:
            row_by_node = {node: row for row, node in enumerate(last_nodes)}
            sample_next_tokens(ready, logits, [row_by_node[request.path[-1]] for request in ready])

        finished = [request for request in ready if request.is_finished(self._stop_tokens)]
        self._running = [request for request in self._running if request not in finished]
        for request in finished:
            self._idle_paths.pop(request.path[-1], None)
            self._idle_paths[request.path[-1]] = request.path
        return finished

    def _admit_waiting(self) -> None:
        """Start waiting requests, in order, while their longest reply is sure to fit in the cache."""
        reserved_nodes = sum(request.max_new_nodes for request in self._running)
        while self.waiting:
            request = self.waiting[0]
            request.path.clear()
            self._tree.follow(request.path, request.keys)
            reserved_nodes += request.max_new_nodes

            room = self._cache_tokens - reserved_nodes
            if len(self._tree) > room and not self._evict_down_to(room, [*self._running, request]):
                return
            if request.path:
                self._idle_paths.pop(request.path[-1], None)  # This request continues that path.
            self._running.append(self.waiting.popleft())

    def _evict_down_to(self, room: int, live_requests: list[SamplingRequest]) -> bool:
        """Shrink the tree to `room` nodes, and return whether the live requests allow that.

        As in vLLM, the least recently used prefixes go first, each from its end. The others probably belong
        to episodes that are running a tool, and will be back.
        """
        kept_nodes = {node for request in live_requests for node in request.path}
        if len(kept_nodes) > room:
            return False

        limit = room - int(_SPARE_SHARE * self._cache_tokens)
        kept_paths = []
        for path in reversed(self._idle_paths.values()):
            # What is kept of a path is always a prefix of it.
            shared_length = bisect_left(path, True, key=lambda node: node not in kept_nodes)
            length = shared_length + max(limit - len(kept_nodes), 0)
            if min(length, len(path)) > shared_length:
                kept_nodes.update(path[shared_length:length])
                kept_paths.append(path[:length])

        self._idle_paths = {path[-1]: path for path in reversed(kept_paths)}
        self._tree.keep_only([kept_nodes])
        return True

    def _plan_pass(self) -> tuple[dict[SamplingRequest, Span], list[SamplingRequest]]:
        """Return the spans to compute now, and the requests that will then have logits to sample from."""
        self._running.sort(key=lambda request: request.keys)  # This puts shared prefixes side by side.
        spans = {}
        ready = []
        scheduled_nodes: set[int] = set()
        for request in self._running:
            # A full pass still takes requests that need one token, but reads no more prompts.
            token_allowance = max(_MAX_TOKENS_PER_PASS - len(scheduled_nodes), 1)
            is_reading_prompt = len(request.tokens) - len(request.path) > 1
            if token_allowance == 1 and is_reading_prompt:
                continue

            new_count = self._tree.grow(request.path, request.keys, token_allowance)
            if not request.generation.tokens:
                request.prefill_tokens += new_count
            if len(request.path) == len(request.tokens):
                ready.append(request)
                if request.path[-1] not in scheduled_nodes:
                    new_count = max(new_count, 1)  # Logits are not cached, so a cached last node runs again.
            if new_count:
                span = Span(request.path, new_count)
                spans[request] = span
                scheduled_nodes.update(span.new_nodes)
        return spans, ready


class ChainScheduler:
    """A ChainScheduler samples one reply at a time, with a cache of the model's own kind.

    It shares no prefix, so it is slow. vLLM serves these models well.
    """

    cached_tokens = 0

    def __init__(self, policy: Policy, stop_tokens: frozenset[int]) -> None:
        self.waiting: deque[SamplingRequest] = deque()
        self.tokens_computed = 0
        self._policy = policy
        self._stop_tokens = stop_tokens
        self._cache: dict[str, Any] = {}

    @torch.inference_mode()
    def step(self) -> list[SamplingRequest]:
        """Sample one token for the first waiting request, and return that request if it has finished."""
        request = self.waiting[0]
        new_tokens = request.tokens[-1:] if self._cache else request.tokens
        input_ids = torch.tensor([new_tokens], device=self._policy.device)
        new_indices = range(len(request.tokens) - len(new_tokens), len(request.tokens))
        with (
            _show_images(self._policy, [Stretch(new_indices, request.sampling.images)]) as positions,
            _record(self._policy.routers, len(new_tokens)) as routing,
        ):
            # Some recurrent models have no argument for positions.
            inputs = self._cache if positions is None else self._cache | {"position_ids": positions}
            output = self._policy.model(input_ids=input_ids, use_cache=True, logits_to_keep=1, **inputs)
        if routing is not None:
            request.routing_parts.append(routing if self._cache else routing[request.unrouted_positions])
        self._cache = {name: output[name] for name in _CACHE_NAMES if name in output}
        self.tokens_computed += len(new_tokens)
        if not request.generation.tokens:
            request.prefill_tokens = len(new_tokens)

        sample_next_tokens([request], output.logits[0, -1:].float(), [0])
        if not request.is_finished(self._stop_tokens):
            return []
        self._cache = {}
        return [self.waiting.popleft()]


@contextmanager
def _show_images(policy: Policy, stretches: Sequence[Stretch]) -> Iterator[torch.Tensor | None]:
    """Let the pass in this block see its images, and yield its position ids, or None if it has no image."""
    encoder = policy.image_encoder
    if encoder is None or not any(stretch.images for stretch in stretches):
        yield None
        return
    images = describe_pass(encoder.processor, stretches)
    with encoder.show(images, policy.device):
        yield torch.from_numpy(images.positions).unsqueeze(-2).to(policy.device)


def _record(routers: Routers | None, tokens: int) -> AbstractContextManager[Routing | None]:
    return routers.record(tokens) if routers else nullcontext()
