"""This module attends over a whole tree with FlexAttention, on CUDA. segments.py explains `ends`."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

_BLOCK_SIZE = 128
_MAX_RECOMPILES = 128
# For under 128 queries, torch would pick its kernel for decoding, which has no tile for most such passes.
_KERNEL_OPTIONS = {"BACKEND": "TRITON"}


class FlexPlan:
    """A FlexPlan attends over a tree in one call, under a block mask."""

    def __init__(self, ends: NDArray[np.int64], device: torch.device) -> None:
        self.mask = _build_block_mask(torch.from_numpy(ends).to(device))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        output = _compile_kernel()(
            query,
            key,
            value,
            block_mask=self.mask,
            scale=scale,
            enable_gqa=True,
            kernel_options=_KERNEL_OPTIONS,
        )
        return output.transpose(1, 2)


def _build_block_mask(ends: Tensor) -> BlockMask:
    """Build the mask from each block's extremes. `create_block_mask` would look at every pair of nodes."""
    nodes = len(ends)
    ends = pad(ends, (0, -nodes % _BLOCK_SIZE))
    ends_by_block = ends.view(-1, _BLOCK_SIZE)
    keys = torch.arange(len(ends_by_block), device=ends.device)
    queries = keys[:, None]
    is_touched = (keys <= queries) & (ends_by_block.amax(1) > queries * _BLOCK_SIZE)
    is_full = (keys < queries) & (ends_by_block.amin(1) >= (queries + 1) * _BLOCK_SIZE)

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    return BlockMask.from_kv_blocks(
        *_list_blocks(is_touched & ~is_full), *_list_blocks(is_full), _BLOCK_SIZE, is_visible, (nodes, nodes)
    )


def _list_blocks(is_selected: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each block of queries, how many blocks of keys are selected, and their indices."""
    flags = is_selected[None, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _compile_kernel() -> Callable[..., Tensor]:
    """Compile FlexAttention so that it fails, rather than run uncompiled and hold every score in memory."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MAX_RECOMPILES)
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
