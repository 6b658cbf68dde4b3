"""Logprobs of chosen tokens, without ever holding the logits of more than a few positions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from lorimer.training.compilation import FEWEST_TOKENS_TO_COMPILE
from lorimer.training.logit_transform import LogitTransform

LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 27}


@dataclass(frozen=True)
class Choice:
    """Hidden state `rows[i]` predicts `targets[i]`. Rows are in rising order."""

    rows: Tensor
    targets: Tensor
    temperature: float
    transform: LogitTransform
    is_compiled: bool

    def pick(self, logits: Tensor, first_row: int, part: slice) -> tuple[Tensor, Tensor]:
        """Return the logprobs and entropies of that part of the targets, whose rows start at `first_row`."""
        is_worth_compiling = self.is_compiled and len(self.rows) >= FEWEST_TOKENS_TO_COMPILE
        score = _compiled_score() if is_worth_compiling else _score
        rows = self.rows[part] - first_row
        return score(logits, rows, self.targets[part], self.transform, self.temperature)

    def chunks(self, count: int, size: int) -> Iterator[tuple[slice, slice]]:
        """Of the hidden states, and of the targets that they predict."""
        starts = range(0, count + size, size)
        edges = torch.searchsorted(self.rows, self.rows.new_tensor(starts)).tolist()
        for start, first, stop in zip(starts, edges, edges[1:], strict=False):
            yield slice(start, start + size), slice(first, stop)


def _score(
    logits: Tensor, rows: Tensor, targets: Tensor, transform: LogitTransform, temperature: float
) -> tuple[Tensor, Tensor]:
    logprobs = transform.apply(logits, temperature).log_softmax(-1)
    constants = logprobs.detach()
    entropies = -constants.exp().mul_(constants).sum(-1)
    return logprobs[rows, targets], entropies[rows]


@cache
def _compiled_score() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_score, dynamic=True)


def teach_to_choose(head: nn.Linear) -> None:
    """`head(hidden, choice)` then gives logprobs and entropies.

    All chunks are inside one call of the module, because under ZeRO-3 each call gathers its weights,
    and ranks with unequal numbers of chunks would wait for each other for ever.
    """
    plain: Callable[[Tensor], Tensor] = type(head).forward.__get__(head)

    def forward(hidden: Tensor, choice: Choice | None = None) -> Any:
        if choice is None:
            return plain(hidden)
        size = max(LOGITS_AT_ONCE[hidden.device.type] // head.out_features, 1)
        if len(hidden) <= size:
            return choice.pick(plain(hidden), 0, slice(None))
        return _InChunks.apply(hidden, head.weight, head.bias, head, choice, size)

    head.forward = forward  # type: ignore[assignment]


@contextmanager
def answering_with(head: nn.Linear, logits: Tensor) -> Iterator[list[Tensor]]:
    """In this block the head gives these logits without computing anything. The list gets its inputs."""
    inputs: list[Tensor] = []

    def forward(hidden: Tensor) -> Tensor:
        inputs.append(hidden)
        return logits.clone()  # some models change their logits in place

    usual = head.forward
    head.forward = forward  # type: ignore[assignment]
    try:
        yield inputs
    finally:
        head.forward = usual  # type: ignore[method-assign]


class _InChunks(torch.autograd.Function):
    """The backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: nn.Linear,
        choice: Choice,
        size: int,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden)
        ctx.head, ctx.choice, ctx.size = head, choice, size
        picked = [
            choice.pick(linear(hidden[rows], weight, bias), rows.start, part)
            for rows, part in choice.chunks(len(hidden), size)
        ]
        logprobs, entropies = map(torch.cat, zip(*picked, strict=True))
        ctx.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,), weight, bias = ctx.saved_tensors, ctx.head.weight, ctx.head.bias
        of_hidden = torch.empty_like(hidden)
        of_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        of_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows, part in ctx.choice.chunks(len(hidden), ctx.size):
            logits = linear(hidden[rows], weight, bias).requires_grad_()
            with torch.enable_grad():
                logprobs, _ = ctx.choice.pick(logits, rows.start, part)
            (of_logits,) = torch.autograd.grad(logprobs, logits, gradient[part])
            of_hidden[rows] = of_logits @ weight
            if of_weight is not None:
                of_weight += of_logits.t() @ hidden[rows]
            if of_bias is not None:
                of_bias += of_logits.sum(0)
        return of_hidden, of_weight, of_bias, None, None, None
