"""This module cuts a tree into segments for torch's attention kernel on a CPU."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorimer.model.attention.segments import Segment, find_unbranched_stretches

# Short stretches share a call, under a mask. A call costs about as much as this many scores.
_CALL_COST = 4000
_MAX_MASKED_QUERIES = 256


def plan_cpu_segments(ends: NDArray[np.int64], dtype: torch.dtype) -> list[Segment]:
    """Return the segments of the tree that `ends` describes."""
    return [_build_segment(ends, start, stop, dtype) for start, stop in _merge_stretches(ends)]


def _merge_stretches(ends: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each segment's keys. Stretches are merged while that is cheaper."""
    start = 0
    reach = int(ends[0])  # where the queries of the current segment stop
    for stretch_start, stop in find_unbranched_stretches(ends)[1:]:
        end = int(ends[stretch_start])
        queries = max(reach, end) - start
        cost_apart = (
            (stretch_start - start) * (reach - start)
            + (stop - stretch_start) * (end - stretch_start)
            + _CALL_COST
        )
        cost_together = (stop - start) * queries
        if queries > _MAX_MASKED_QUERIES or cost_together > cost_apart:
            yield start, stretch_start
            start = stretch_start
            reach = end
        reach = max(reach, end)
    yield start, len(ends)


def _build_segment(ends: NDArray[np.int64], start: int, stop: int, dtype: torch.dtype) -> Segment:
    key_ends = torch.from_numpy(ends[start:stop])
    reach = int(key_ends.max())
    mask = None
    if key_ends.min() < reach:
        queries = torch.arange(start, reach)[:, None]
        is_visible = (torch.arange(start, stop) <= queries) & (queries < key_ends)
        mask = torch.where(is_visible, 0, -torch.inf).to(dtype)
    return Segment(slice(start, stop), slice(start, reach), _CpuKernel(mask))


@dataclass(frozen=True)
class _CpuKernel:
    """A _CpuKernel calls torch's flash attention for CPUs. Without a mask, it is causal."""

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
