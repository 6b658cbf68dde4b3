"""This module draws the next token for each reply that the embedded engine is sampling."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorimer.core.images import ImagePlace
from lorimer.core.routing import Routing
from lorimer.inference.engine import Generation, Sampling

# A token is found in two steps, by block and within it, which spares a running sum over the vocabulary.
_BLOCK_SIZE = 256


@dataclass(eq=False)
class SamplingRequest:
    """A SamplingRequest is one reply in progress.

    `tokens` holds the prompt and what has been sampled so far. `keys` holds the same for the prefix tree,
    with a number of each image's own in place of its tokens. `path` holds the nodes of that tree that have
    been computed. `routing_parts` holds the rows of routing that it has been given.
    """

    tokens: list[int]
    sampling: Sampling
    path: list[int] = field(default_factory=list)
    generation: Generation = field(default_factory=lambda: Generation([], []))
    routing_parts: list[Routing] = field(default_factory=list)
    is_abandoned: bool = False
    prefill_tokens: int = 0
    """The number of prompt tokens that were computed for this request, because they were not cached."""

    def __post_init__(self) -> None:
        # A generator of its own makes a reply independent of what else is in the batch.
        self.rng = random.Random(self.sampling.seed)
        self.max_length = len(self.tokens) + self.sampling.max_tokens
        self.keys = list(self.tokens)
        for placed in self.sampling.images:
            self.keys[placed.place.indices] = [_make_image_key(placed.place)] * placed.place.length

    @property
    def max_new_nodes(self) -> int:
        """The number of nodes that this request may still add to the prefix tree."""
        return self.max_length - len(self.path)

    @property
    def unrouted_positions(self) -> slice:
        """The positions whose routing this request still wants, once all of `tokens` have been read."""
        if self.sampling.routing_start is None:
            return slice(0)
        start = len(self.tokens) - 1 if self.routing_parts else self.sampling.routing_start
        return slice(start, len(self.tokens))

    def is_finished(self, stop_tokens: frozenset[int]) -> bool:
        return self.is_abandoned or self.tokens[-1] in stop_tokens or len(self.tokens) == self.max_length


def sample_next_tokens(requests: Sequence[SamplingRequest], logits: Tensor, rows: Sequence[int]) -> None:
    """Append one token to each request, by inverse transform sampling. `rows` gives each one's logits."""
    logprobs, request_rows = _compute_logprobs(requests, logits, rows)

    probabilities = logprobs.exp()
    padding = -logprobs.shape[1] % _BLOCK_SIZE
    if padding:
        probabilities = pad(probabilities, (0, padding))
    blocks = probabilities.unflatten(1, (-1, _BLOCK_SIZE))

    draws = logprobs.new_tensor([[request.rng.random()] for request in requests], dtype=torch.float64)
    block_indices, draws_in_block = _invert_cdf(blocks.sum(-1)[request_rows], draws)
    offsets, _ = _invert_cdf(blocks[request_rows, block_indices], draws_in_block)
    tokens = block_indices * _BLOCK_SIZE + offsets

    token_logprobs = logprobs[request_rows, tokens].tolist()
    for request, token, logprob in zip(requests, tokens.tolist(), token_logprobs, strict=True):
        request.tokens.append(token)
        request.keys.append(token)
        request.generation.tokens.append(token)
        request.generation.logprobs.append(logprob)


def _make_image_key(place: ImagePlace) -> int:
    """Return a number that no token and no other image has."""
    return -int.from_bytes(f"{place.name} {place.max_edge}".encode())


def _compute_logprobs(
    requests: Sequence[SamplingRequest], logits: Tensor, rows: Sequence[int]
) -> tuple[Tensor, list[int]]:
    """Return logprobs for each distinct pair of a row and a temperature, and each request's row in them."""
    pairs = [(row, request.sampling.temperature) for row, request in zip(rows, requests, strict=True)]
    distinct_pairs = list(dict.fromkeys(pairs))

    can_use_logits_unchanged = distinct_pairs == [(row, 1) for row in range(len(logits))]
    if not can_use_logits_unchanged:
        temperatures = logits.new_tensor([[temperature] for _, temperature in distinct_pairs])
        logits = logits[[row for row, _ in distinct_pairs]] / temperatures

    row_by_pair = {pair: row for row, pair in enumerate(distinct_pairs)}
    return logits.log_softmax(-1), [row_by_pair[pair] for pair in pairs]


def _invert_cdf(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each row, the entry that its draw falls in, and how far into that entry, from 0 to 1."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    points = draws.clamp(0, 1 - 1e-12) * cumulative[:, -1:]
    indices = torch.searchsorted(cumulative, points, right=True).clamp_(max=weights.shape[1] - 1)
    fractions = 1 - (cumulative.gather(1, indices) - points) / weights.gather(1, indices)
    return indices[:, 0], fractions
