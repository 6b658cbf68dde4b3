"""Cutting a tree into segments for torch's attention kernel on a CPU."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorimer.model.attention.segments import Segment, find_unbranched_stretches

# Short stretches share a call, under a mask. A call costs about as much as this many scores.
_CALL_COST = 4000
_MOST_MASKED_QUERIES = 256


def plan_cpu_segments(ends: NDArray[np.int64], dtype: torch.dtype) -> list[Segment]:
    return [_segment(ends, start, stop, dtype) for start, stop in _key_ranges(ends)]


def _key_ranges(ends: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    start = 0
    reach = int(ends[0])
    for first, stop in find_unbranched_stretches(ends)[1:]:
        end = int(ends[first])
        queries = max(reach, end) - start
        apart = (first - start) * (reach - start) + (stop - first) * (end - first) + _CALL_COST
        if queries > _MOST_MASKED_QUERIES or (stop - start) * queries > apart:
            yield start, first
            start = first
            reach = end
        reach = max(reach, end)
    yield start, len(ends)


def _segment(ends: NDArray[np.int64], start: int, stop: int, dtype: torch.dtype) -> Segment:
    own_ends = torch.from_numpy(ends[start:stop])
    reach = int(own_ends.max())
    mask = None
    if own_ends.min() < reach:
        queries = torch.arange(start, reach)[:, None]
        is_visible = (torch.arange(start, stop) <= queries) & (queries < own_ends)
        mask = torch.where(is_visible, 0, -torch.inf).to(dtype)
    return Segment(slice(start, stop), slice(start, reach), _CpuKernel(mask))


@dataclass(frozen=True)
class _CpuKernel:
    """Without a mask, it is causal."""

    mask: Tensor | None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        output, log_sum_exps = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, is_causal=self.mask is None, attn_mask=self.mask, scale=scale
        )
        return output, log_sum_exps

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
        gradients: tuple[Tensor, Tensor, Tensor] = (
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                gradient,
                query,
                key,
                value,
                output,
                log_sum_exps,
                0.0,
                self.mask is None,
                attn_mask=self.mask,
                scale=scale,
            )
        )
        return gradients
