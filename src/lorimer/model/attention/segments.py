"""Attention over a whole tree by ordinary attention kernels, in memory that grows only with its nodes.

Nodes are in depth-first order, so those that see node k are k up to `ends[k]`. The keys of an
unbranched stretch are therefore one slice, and so are their queries, under a plain causal kernel.
Each query's results from the stretches above it are joined by their log-sum-exps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Kernel(Protocol):
    """Its tensors are [1, heads, nodes, dim], and its log-sum-exps are [1, heads, nodes]."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and the log-sum-exp of each query's scores."""

    def backward(
        self,
        gradient: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        log_sum_exps: Tensor,
        scale: float | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of the query, the key and the value."""


@dataclass(frozen=True)
class Segment:
    """One call of a kernel. A tree's segments cover each visible pair of a query and a key once."""

    keys: slice
    queries: slice
    kernel: Kernel


def find_unbranched_stretches(ends: NDArray[np.int64]) -> list[tuple[int, int]]:
    """Return where each stretch starts and stops. The nodes of a stretch have the same descendants."""
    branch_points = (np.flatnonzero(np.diff(ends)) + 1).tolist()
    return list(pairwise([0, *branch_points, len(ends)]))


class SegmentPlan:
    """Activation checkpointing runs each layer twice: first without gradients, and then with them.

    The plan keeps up to `spare_bytes` of results from the first run, so the second need not attend again.
    """

    def __init__(self, segments: Sequence[Segment], spare_bytes: float = 0) -> None:
        self._segments = segments
        self._spare_bytes = spare_bytes
        self._kept: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if layer in self._kept:
            output, log_sum_exps = self._kept.pop(layer)
        else:
            output, log_sum_exps = _attend_by_segments(self._segments, query, key, value, scale)
        size = output.nbytes + log_sum_exps.nbytes
        if not torch.is_grad_enabled() and size <= self._spare_bytes:
            self._kept[layer] = (output, log_sum_exps)
            self._spare_bytes -= size
        tracked: Tensor = _WithGradient.apply(query, key, value, output, log_sum_exps, self._segments, scale)
        return tracked.transpose(1, 2)


@torch.no_grad()
def _attend_by_segments(
    segments: Sequence[Segment], query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    if len(segments) == 1:
        return segments[0].kernel.forward(query, key, value, scale)
    _, heads, nodes, width = query.shape
    output = torch.zeros(1, nodes, heads, width, device=query.device).transpose(1, 2)
    log_sum_exps = torch.full((1, nodes, heads), -torch.inf, device=query.device).transpose(1, 2)
    for segment in segments:
        part, part_log_sum_exps = segment.kernel.forward(
            query[:, :, segment.queries], key[:, :, segment.keys], value[:, :, segment.keys], scale
        )
        so_far = log_sum_exps[:, :, segment.queries]
        weight_of_part = (part_log_sum_exps - so_far).sigmoid_().unsqueeze(-1)
        output[:, :, segment.queries].lerp_(part.float(), weight_of_part)
        torch.logaddexp(so_far, part_log_sum_exps, out=so_far)
    return output.to(query.dtype), log_sum_exps


class _WithGradient(torch.autograd.Function):
    """Joins an output that has already been computed to the graph of its inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        log_sum_exps: Tensor,
        segments: Sequence[Segment],
        scale: float | None,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, output, log_sum_exps)
        ctx.segments = segments
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Given the whole output and its log-sum-exps, a kernel gives its segment's exact share."""
        query, key, value, output, log_sum_exps = ctx.saved_tensors
        if len(ctx.segments) == 1:
            gradients = ctx.segments[0].kernel.backward(gradient, *ctx.saved_tensors, ctx.scale)
            return *gradients, None, None, None, None
        of_query, of_key, of_value = map(torch.zeros_like, (query, key, value))
        for segment in ctx.segments:
            query_share, key_share, value_share = segment.kernel.backward(
                gradient[:, :, segment.queries],
                query[:, :, segment.queries],
                key[:, :, segment.keys],
                value[:, :, segment.keys],
                output[:, :, segment.queries],
                log_sum_exps[:, :, segment.queries],
                ctx.scale,
            )
            of_query[:, :, segment.queries].add_(query_share)
            of_key[:, :, segment.keys].add_(key_share)
            of_value[:, :, segment.keys].add_(value_share)
        return of_query, of_key, of_value, None, None, None, None
