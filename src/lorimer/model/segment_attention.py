"""Attention over a whole tree on a CPU, in memory that grows only with its nodes.

Nodes are in depth-first order, so those that see node k are k up to `ends[k]`. The keys of an
unbranched stretch are therefore one slice, and so are their queries, under a plain causal kernel.
Each query's results from the stretches above it are joined by their log-sum-exps.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Short stretches share a call, under a mask. A call costs about as much as this many scores.
_CALL_COST = 4000
_MOST_MASKED_QUERIES = 256


@dataclass(frozen=True)
class _Piece:
    keys: slice
    queries: slice
    mask: Tensor | None  # None is causal


class SegmentPlan:
    def __init__(self, ends: NDArray[np.int64], dtype: torch.dtype) -> None:
        self._pieces = [_piece(ends, start, stop, dtype) for start, stop in _key_ranges(ends)]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        output: Tensor = _Attention.apply(query, key, value, self._pieces, scale)
        return output.transpose(1, 2)


def _key_ranges(ends: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    edges = [0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), len(ends)]
    start, reach = 0, int(ends[0])
    for first, stop in pairwise(edges[1:]):
        end = int(ends[first])
        queries = max(reach, end) - start
        apart = (first - start) * (reach - start) + (stop - first) * (end - first) + _CALL_COST
        if queries > _MOST_MASKED_QUERIES or (stop - start) * queries > apart:
            yield start, first
            start, reach = first, end
        reach = max(reach, end)
    yield start, len(ends)


def _piece(ends: NDArray[np.int64], start: int, stop: int, dtype: torch.dtype) -> _Piece:
    own = torch.from_numpy(ends[start:stop])
    reach, mask = int(own.max()), None
    if own.min() < reach:
        queries = torch.arange(start, reach)[:, None]
        is_visible = (torch.arange(start, stop) <= queries) & (queries < own)
        mask = torch.where(is_visible, 0, -torch.inf).to(dtype)
    return _Piece(slice(start, stop), slice(start, reach), mask)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, pieces: list[_Piece], scale: float | None
    ) -> Tensor:
        _, heads, nodes, width = query.shape
        output = torch.zeros(1, nodes, heads, width).transpose(1, 2)
        totals = torch.full((1, nodes, heads), -torch.inf).transpose(1, 2)
        for piece in pieces:
            part, part_total = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, piece.queries],
                key[:, :, piece.keys],
                value[:, :, piece.keys],
                is_causal=piece.mask is None,
                attn_mask=piece.mask,
                scale=scale,
            )
            total = totals[:, :, piece.queries]
            output[:, :, piece.queries].lerp_(part.float(), (part_total - total).sigmoid_().unsqueeze(-1))
            torch.logaddexp(total, part_total, out=total)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, totals)
        ctx.pieces, ctx.scale = pieces, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        """Given the whole output and its log-sum-exps, the kernel gives each piece's exact share."""
        query, key, value, output, totals = ctx.saved_tensors
        of_query, of_key, of_value = torch.zeros_like(query), torch.empty_like(key), torch.empty_like(value)
        for piece in ctx.pieces:
            share, of_key[:, :, piece.keys], of_value[:, :, piece.keys] = (
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    gradient[:, :, piece.queries],
                    query[:, :, piece.queries],
                    key[:, :, piece.keys],
                    value[:, :, piece.keys],
                    output[:, :, piece.queries],
                    totals[:, :, piece.queries],
                    0.0,
                    piece.mask is None,
                    attn_mask=piece.mask,
                    scale=ctx.scale,
                )
            )
            of_query[:, :, piece.queries] += share
        return of_query, of_key, of_value, None, None
