"""Attention over a whole tree on CUDA. Nodes are in depth-first order: k up to `ends[k]` see node k."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

_BLOCK = 128
_MOST_VARIANTS = 128
# For under 128 queries, torch would pick its kernel for decoding, which has no tile for most such passes.
_OPTIONS = {"BACKEND": "TRITON"}


class FlexPlan:
    def __init__(self, ends: NDArray[np.int64], device: torch.device) -> None:
        self.mask = _block_mask(torch.from_numpy(ends).to(device))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        output = _kernel()(
            query, key, value, block_mask=self.mask, scale=scale, enable_gqa=True, kernel_options=_OPTIONS
        )
        return output.transpose(1, 2)


def _block_mask(ends: Tensor) -> BlockMask:
    """Made from each block's extremes. `create_block_mask` would look at every pair of nodes."""
    nodes = len(ends)
    ends = pad(ends, (0, -nodes % _BLOCK))
    by_block = ends.view(-1, _BLOCK)
    keys = torch.arange(len(by_block), device=ends.device)
    queries = keys[:, None]
    is_touched = (keys <= queries) & (by_block.amax(1) > queries * _BLOCK)
    is_full = (keys < queries) & (by_block.amin(1) >= (queries + 1) * _BLOCK)

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    return BlockMask.from_kv_blocks(
        *_listed(is_touched & ~is_full), *_listed(is_full), _BLOCK, is_visible, (nodes, nodes)
    )


def _listed(is_in: Tensor) -> tuple[Tensor, Tensor]:
    flags = is_in[None, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _kernel() -> Callable[..., Tensor]:
    """It must fail rather than fall back on the uncompiled function, which makes every score."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_VARIANTS)
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
