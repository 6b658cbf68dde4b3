"""This module computes the logprobs of sampled tokens in chunks, so that all logits never exist at once.

Some models scale their head's output, cap it, or cut off a padded vocabulary. Architectures give those
settings different names and meanings, so `LogitTransform` measures their effect instead of reading them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from lorimer.core.errors import InputError
from lorimer.training.compilation import MIN_TOKENS_TO_COMPILE

LOGITS_PER_CHUNK = {"cpu": 1 << 24, "cuda": 1 << 27}

# No soft cap changes the tiny logit, and every soft cap limits the huge one.
_TINY_LOGIT = 2.0**-12
_HUGE_LOGIT = 2.0**40
_LARGEST_USUAL_LOGIT = 60
_TOLERANCE = 1e-4


def make_test_logits(vocabulary: int, device: torch.device) -> Tensor:
    """Return made-up logits, [1, 3, vocabulary]. Two positions measure a transform, and one checks it."""
    tiny = torch.full((vocabulary,), _TINY_LOGIT, device=device)
    huge = torch.full((vocabulary,), _HUGE_LOGIT, device=device)
    usual = torch.linspace(-_LARGEST_USUAL_LOGIT, _LARGEST_USUAL_LOGIT, vocabulary, device=device)
    return torch.stack([tiny, huge, usual])[None]


@dataclass(frozen=True)
class LogitTransform:
    """A LogitTransform is what a model does to the output of its head."""

    vocabulary: int
    scale: float
    cap: float | None

    @classmethod
    def measure(cls, test_logits: Tensor, model_logits: Tensor) -> Self:
        """Work out the transform from what the model returned when its head returned `test_logits`."""
        # The first position tests a tiny logit, which no cap affects, and the second a huge one.
        transformed_tiny = model_logits[0, 0, 0].item()
        transformed_huge = model_logits[0, 1, 0].item()
        scale = transformed_tiny / _TINY_LOGIT
        is_capped = transformed_huge < scale * _HUGE_LOGIT / 2
        cap = transformed_huge if is_capped else None
        transform = cls(vocabulary=model_logits.shape[-1], scale=scale, cap=cap)

        predicted = transform.apply(test_logits)
        if not torch.allclose(predicted, model_logits.float(), rtol=_TOLERANCE, atol=_TOLERANCE):
            raise InputError(
                "this model cannot be trained: it changes its head's logits in another way than by a scale "
                "and a soft cap, so the trainer's logprobs would not be its own"
            )
        return transform

    def apply(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the model's logits in float32, divided by the temperature."""
        if self.vocabulary < logits.shape[-1]:
            logits = logits[..., : self.vocabulary]
        logits = logits.float()
        scale = self.scale
        if self.cap:
            logits = (logits * (scale / self.cap)).tanh()
            scale = self.cap
        return logits if scale == temperature else logits * (scale / temperature)


@dataclass(frozen=True)
class LogprobRequest:
    """A LogprobRequest asks for the logprob of `targets[i]` after hidden state `rows[i]`, for every i."""

    rows: Tensor  # [targets], in rising order
    targets: Tensor  # [targets]
    temperature: float
    transform: LogitTransform
    is_compiled: bool

    def split(self, row_count: int, chunk_rows: int) -> Iterator[tuple[slice, slice]]:
        """Yield each chunk's slice of the hidden states, and the slice of the targets that those predict."""
        first_rows = range(0, row_count + chunk_rows, chunk_rows)
        edges = torch.searchsorted(self.rows, self.rows.new_tensor(first_rows)).tolist()
        for first_row, start, stop in zip(first_rows, edges, edges[1:], strict=False):
            yield slice(first_row, first_row + chunk_rows), slice(start, stop)

    def score_chunk(self, logits: Tensor, first_row: int, target_slice: slice) -> tuple[Tensor, Tensor]:
        """Return the logprobs and entropies of a chunk's targets, from its [rows, vocabulary] logits."""
        is_worth_compiling = self.is_compiled and len(self.rows) >= MIN_TOKENS_TO_COMPILE
        score = _compile_score() if is_worth_compiling else _score
        rows = self.rows[target_slice] - first_row
        return score(logits, rows, self.targets[target_slice], self.transform, self.temperature)


def _score(
    logits: Tensor, rows: Tensor, targets: Tensor, transform: LogitTransform, temperature: float
) -> tuple[Tensor, Tensor]:
    logprobs = transform.apply(logits, temperature).log_softmax(-1)
    detached = logprobs.detach()
    entropies = -detached.exp().mul_(detached).sum(-1)
    return logprobs[rows, targets], entropies[rows]


@cache
def _compile_score() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_score, dynamic=True)


def patch_head_for_chunked_logprobs(head: nn.Linear) -> None:
    """Make `head(hidden, request)` return logprobs and entropies. `head(hidden)` still returns logits.

    All chunks are computed inside one call of the module. Under ZeRO-3 each call gathers the module's
    weights, so ranks with unequal numbers of chunks would otherwise wait for each other for ever.
    """
    compute_logits: Callable[[Tensor], Tensor] = type(head).forward.__get__(head)

    def forward(hidden: Tensor, request: LogprobRequest | None = None) -> Any:
        if request is None:
            return compute_logits(hidden)
        chunk_rows = max(LOGITS_PER_CHUNK[hidden.device.type] // head.out_features, 1)
        if len(hidden) <= chunk_rows:
            return request.score_chunk(compute_logits(hidden), 0, slice(None))
        return _ChunkedLogprobs.apply(hidden, head.weight, head.bias, head, request, chunk_rows)

    head.forward = forward  # type: ignore[assignment]


@contextmanager
def bypass_head(head: nn.Linear, logits: Tensor) -> Iterator[list[Tensor]]:
    """Make the head return these logits without computing anything, and yield a list that gets its inputs."""
    inputs: list[Tensor] = []

    def forward(hidden: Tensor) -> Tensor:
        inputs.append(hidden)
        return logits.clone()  # some models change their logits in place

    usual_forward = head.forward
    head.forward = forward  # type: ignore[assignment]
    try:
        yield inputs
    finally:
        head.forward = usual_forward  # type: ignore[method-assign]


class _ChunkedLogprobs(torch.autograd.Function):
    """This function keeps no logits for the backward pass, which computes each chunk's again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: nn.Linear,
        request: LogprobRequest,
        chunk_rows: int,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden)
        ctx.head = head
        ctx.request = request
        ctx.chunk_rows = chunk_rows

        chunks = [
            request.score_chunk(linear(hidden[rows], weight, bias), rows.start, targets)
            for rows, targets in request.split(len(hidden), chunk_rows)
        ]
        logprobs, entropies = map(torch.cat, zip(*chunks, strict=True))
        ctx.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, logprobs_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,) = ctx.saved_tensors
        weight = ctx.head.weight
        bias = ctx.head.bias
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None

        for rows, targets in ctx.request.split(len(hidden), ctx.chunk_rows):
            logits = linear(hidden[rows], weight, bias).requires_grad_()
            with torch.enable_grad():
                logprobs, _ = ctx.request.score_chunk(logits, rows.start, targets)
            (logits_grad,) = torch.autograd.grad(logprobs, logits, logprobs_grad[targets])
            hidden_grad[rows] = logits_grad @ weight
            if weight_grad is not None:
                weight_grad += logits_grad.t() @ hidden[rows]
            if bias_grad is not None:
                bias_grad += logits_grad.sum(0)
        return hidden_grad, weight_grad, bias_grad, None, None, None
