"""A reply being sampled by the embedded engine."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorimer.inference.engine import Generation, Sampling

# A token is found in two steps, by block and within it, which spares a running sum over the vocabulary.
_BLOCK = 256


@dataclass(eq=False)
class SamplingRequest:
    tokens: list[int]
    sampling: Sampling
    path: list[int] = field(default_factory=list)
    generation: Generation = field(default_factory=lambda: Generation([], []))
    is_abandoned: bool = False

    def __post_init__(self) -> None:
        # A generator of its own makes a reply independent of what else is in the batch.
        self.rng = random.Random(self.sampling.seed)
        self.longest = len(self.tokens) + self.sampling.max_tokens

    @property
    def nodes_to_come(self) -> int:
        return self.longest - len(self.path)

    def is_finished(self, stop_tokens: frozenset[int]) -> bool:
        return self.is_abandoned or self.tokens[-1] in stop_tokens or len(self.tokens) == self.longest


def sample(requests: Sequence[SamplingRequest], logits: Tensor, rows: Sequence[int]) -> None:
    """Append one token to each request, by inverting the distribution in its row at one uniform draw."""
    pairs = [(row, request.sampling.temperature) for row, request in zip(rows, requests, strict=True)]
    kinds = {pair: at for at, pair in enumerate(dict.fromkeys(pairs))}
    if list(kinds) != [(row, 1) for row in range(len(logits))]:
        logits = logits[[row for row, _ in kinds]] / logits.new_tensor([[heat] for _, heat in kinds])
    logprobs, own = logits.log_softmax(-1), [kinds[pair] for pair in pairs]
    padding = -logprobs.shape[1] % _BLOCK
    blocks = (pad(logprobs.exp(), (0, padding)) if padding else logprobs.exp()).unflatten(1, (-1, _BLOCK))
    draws = logits.new_tensor([[request.rng.random()] for request in requests], dtype=torch.float64)
    block, draws = _invert(blocks.sum(-1)[own], draws)
    tokens = block * _BLOCK + _invert(blocks[own, block], draws)[0]
    for request, token, logprob in zip(
        requests, tokens.tolist(), logprobs[own, tokens].tolist(), strict=True
    ):
        request.tokens.append(token)
        request.generation.tokens.append(token)
        request.generation.logprobs.append(logprob)


def _invert(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the entry that its draw falls in, and how far into that, from 0 to 1."""
    sums = weights.cumsum(-1, dtype=torch.float64)
    points = draws.clamp(0, 1 - 1e-12) * sums[:, -1:]
    found = torch.searchsorted(sums, points, right=True).clamp_(max=weights.shape[1] - 1)
    return found[:, 0], 1 - (sums.gather(1, found) - points) / weights.gather(1, found)
