"""Sampling over a prefix tree whose keys and values are kept between passes.

Neighbouring spans are gathered into blocks that attend to the union of their paths, so masks and
work grow with the blocks and not with the square of the batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from lorimer.model.token_tree import Span, TokenTree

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
    _repeated: dict[int, Tensor] = field(default_factory=dict)

    def mask_for(self, heads: int) -> Tensor:
        if heads not in self._repeated:
            self._repeated[heads] = self.mask.repeat_interleave(heads, 0)
        return self._repeated[heads]


@dataclass(frozen=True)
class _Plan:
    nodes: Tensor  # [queries]
    blocks: list[_Block]
    pool: KeyValuePool

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        keys, values = self.pool.store(layer, self.nodes, key[0].transpose(0, 1), value[0].transpose(0, 1))
        # The heads that share a key are given as further queries, so that it is read once for all.
        shared = query.shape[1] // key.shape[1]
        queries = query[0].unflatten(0, (-1, shared)).transpose(1, 2).flatten(1, 2)[None]
        outputs = [
            scaled_dot_product_attention(
                block_query,
                keys.index_select(0, block.nodes).transpose(0, 1)[None],
                values.index_select(0, block.nodes).transpose(0, 1)[None],
                attn_mask=block.mask_for(shared),
                scale=scale,
            )
            for block_query, block in zip(
                queries.split([len(one.mask) * shared for one in self.blocks], 2), self.blocks, strict=True
            )
        ]
        by_query: Tensor = torch.cat(outputs, 2).unflatten(2, (-1, shared))
        return by_query.transpose(1, 2).flatten(2, 3)


def compute_tree_logits(
    model: PreTrainedModel,
    tree: TokenTree,
    spans: Sequence[Span],
    wanted: Sequence[int],
    pool: KeyValuePool,
) -> Tensor:
    """Run the spans' fresh nodes and return the next-token logits of the `wanted` ones, [wanted, vocab]."""
    device = model.device
    nodes = [node for span in spans for node in span.new_nodes]
    positions = [at for span in spans for at in range(len(span.path) - span.new_count, len(span.path))]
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
    return logits.float()


def _cost(queries: int, keys: int) -> int:
    return (queries + _FETCH_COST) * keys + _BLOCK_COST


def _group_spans(spans: Sequence[Span]) -> Iterator[list[Span]]:
    group: list[Span] = []
    keys: set[int] = set()
    queries = 0
    for span in spans:
        merged = keys.union(span.path)
        apart = _cost(queries, len(keys)) + _cost(span.new_count, len(span.path))
        if group and _cost(queries + span.new_count, len(merged)) > apart:
            yield group
            group, merged, queries = [], set(span.path), 0
        group.append(span)
        keys = merged
        queries += span.new_count
    yield group


def _block(spans: Sequence[Span], dtype: torch.dtype, device: torch.device) -> _Block:
    paths = [np.asarray(span.path) for span in spans]
    nodes = np.unique(np.concatenate(paths))
    mask = np.full((sum(span.new_count for span in spans), len(nodes)), -np.inf, dtype=np.float32)
    row = 0
    for span, path in zip(spans, paths, strict=True):
        visible = np.tri(span.new_count, len(path), len(path) - span.new_count, dtype=bool)
        mask[row : row + span.new_count, np.searchsorted(nodes, path)] = np.where(visible, 0, -np.inf)
        row += span.new_count
    return _Block(torch.from_numpy(nodes).to(device), torch.from_numpy(mask).to(device, dtype))
