"""Attention over a prefix tree: each node sees its ancestors and itself, exactly as in a plain sequence.

Neighbouring spans are gathered into blocks that attend to the union of their paths, so masks and
work grow with the blocks and not with the square of the batch. The engine and the trainer share
this code; only the engine keeps keys and values between passes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from lorimer.model.tree import Span, TokenTree

TREE_ATTENTION = "lorimer_tree"
# Fetching a key costs about as much as this many queries reading it; a block has a fixed cost too.
_FETCH_COST = 16
_BLOCK_COST = 3000


class KeyValuePool:
    """Keys and values of every layer, indexed by tree node."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def store(self, layer: int, nodes: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            self._layers[layer] = (
                keys.new_empty(self._capacity, *keys.shape[1:]),
                values.new_empty(self._capacity, *values.shape[1:]),
            )
        all_keys, all_values = self._layers[layer]
        return all_keys.index_copy_(0, nodes, keys), all_values.index_copy_(0, nodes, values)


@dataclass(frozen=True)
class _Block:
    nodes: Tensor  # [keys]
    mask: Tensor  # [queries, keys], added to the scores


@dataclass(frozen=True)
class _Plan:
    nodes: Tensor  # [queries]
    blocks: list[_Block]
    pool: KeyValuePool | None


def tree_logits(
    model: PreTrainedModel,
    tree: TokenTree,
    spans: Sequence[Span],
    wanted: Sequence[int],
    pool: KeyValuePool | None = None,
) -> Tensor:
    """Run the spans' fresh nodes and return the next-token logits of the `wanted` ones, [wanted, vocab].

    Without a pool, the spans must cover the whole tree in the order in which it grew.
    """
    device = model.device
    nodes = [node for span in spans for node in span.fresh_nodes]
    positions = [at for span in spans for at in range(len(span.path) - span.fresh, len(span.path))]
    row_of = {node: row for row, node in enumerate(nodes)}
    plan = _Plan(
        nodes=torch.tensor(nodes, device=device),
        blocks=[_block(group, model.dtype, device) for group in _group_spans(spans)],
        pool=pool,
    )
    output = model(
        input_ids=torch.tensor([[tree.tokens[node] for node in nodes]], device=device),
        position_ids=torch.tensor([positions], device=device),
        logits_to_keep=torch.tensor([row_of[node] for node in wanted], dtype=torch.long, device=device),
        use_cache=False,
        tree_plan=plan,
    )
    logits: Tensor = output.logits.squeeze(0)
    return logits


def _cost(queries: int, keys: int) -> int:
    return (queries + _FETCH_COST) * keys + _BLOCK_COST


def _group_spans(spans: Sequence[Span]) -> Iterator[list[Span]]:
    group: list[Span] = []
    keys: set[int] = set()
    queries = 0
    for span in spans:
        merged = keys.union(span.path)
        apart = _cost(queries, len(keys)) + _cost(span.fresh, len(span.path))
        if group and _cost(queries + span.fresh, len(merged)) > apart:
            yield group
            group, merged, queries = [], set(span.path), 0
        group.append(span)
        keys = merged
        queries += span.fresh
    yield group


def _block(spans: Sequence[Span], dtype: torch.dtype, device: torch.device) -> _Block:
    paths = [np.asarray(span.path) for span in spans]
    nodes = np.unique(np.concatenate(paths))
    mask = np.full((sum(span.fresh for span in spans), len(nodes)), -np.inf, dtype=np.float32)
    row = 0
    for span, path in zip(spans, paths, strict=True):
        visible = np.tri(span.fresh, len(path), len(path) - span.fresh, dtype=bool)
        mask[row : row + span.fresh, np.searchsorted(nodes, path)] = np.where(visible, 0, -np.inf)
        row += span.fresh
    return _Block(torch.from_numpy(nodes).to(device), torch.from_numpy(mask).to(device, dtype))


def _attend(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, queries, head_dim]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_plan: _Plan,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    keys, values = key.squeeze(0).transpose(0, 1), value.squeeze(0).transpose(0, 1)  # [nodes, heads, dim]
    if tree_plan.pool is not None:
        keys, values = tree_plan.pool.store(id(module), tree_plan.nodes, keys, values)
    queries = query.split([len(block.mask) for block in tree_plan.blocks], dim=2)
    outputs = [
        scaled_dot_product_attention(
            block_query,
            keys.index_select(0, block.nodes).transpose(0, 1).unsqueeze(0),
            values.index_select(0, block.nodes).transpose(0, 1).unsqueeze(0),
            attn_mask=block.mask,
            scale=scaling,
            enable_gqa=True,
        ).transpose(1, 2)
        for block_query, block in zip(queries, tree_plan.blocks, strict=True)
    ]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(TREE_ATTENTION, _attend)
