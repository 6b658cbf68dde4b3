"""This module computes attention for sampling, over a prefix tree whose keys and values are cached.

Neighbouring spans are grouped into blocks, and each block attends to the union of its paths. So the masks
and the work grow with the size of a block, and not with the square of the batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import PreTrainedModel

from lorimer.model.token_tree import Span

# Fetching a key costs about as much as this many queries reading it.
_FETCH_COST = 16
# Each block has this fixed cost too, in the same unit.
_BLOCK_COST = 3000
# A sink needs one more dimension in each head, but fast kernels want a multiple of this many.
_SINK_DIMENSIONS = 8


class KeyValuePool:
    """A KeyValuePool is the KV cache of every layer, indexed by tree node."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def store(self, layer: int, nodes: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Cache these nodes' keys and values, and return all of the layer's, [capacity, key heads, dim]."""
        if layer not in self._layers:
            self._layers[layer] = (
                keys.new_empty(self._capacity, *keys.shape[1:]),
                values.new_empty(self._capacity, *values.shape[1:]),
            )
        all_keys, all_values = self._layers[layer]
        return all_keys.index_copy_(0, nodes, keys), all_values.index_copy_(0, nodes, values)


@dataclass(frozen=True)
class _Block:
    key_nodes: Tensor  # [keys]
    mask: Tensor  # [queries, keys], added to the scores
    _repeated_masks: dict[int, Tensor] = field(default_factory=dict)

    def repeat_mask(self, times: int) -> Tensor:
        """Return the mask with each row repeated. All layers share the result."""
        if times not in self._repeated_masks:
            self._repeated_masks[times] = self.mask.repeat_interleave(times, 0)
        return self._repeated_masks[times]


@dataclass(frozen=True)
class _CachedPlan:
    new_nodes: Tensor  # [queries]
    span_groups: list[list[Span]]
    pool: KeyValuePool
    _blocks_by_window: dict[int | None, list[_Block]] = field(default_factory=dict)

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if window not in self._blocks_by_window:
            self._blocks_by_window[window] = [
                _build_block(spans, window, query.dtype, query.device) for spans in self.span_groups
            ]
        blocks = self._blocks_by_window[window]
        keys, values = self.pool.store(
            layer, self.new_nodes, key[0].transpose(0, 1), value[0].transpose(0, 1)
        )

        # The heads that share a key are given as further queries, so that the key is read once for all.
        # That makes the queries [1, key heads, queries * heads_per_key, dim].
        heads_per_key = query.shape[1] // key.shape[1]
        queries = query[0].unflatten(0, (-1, heads_per_key)).transpose(1, 2).flatten(1, 2)[None]
        block_queries = queries.split([len(block.mask) * heads_per_key for block in blocks], 2)

        outputs = [
            _attend_in_block(
                block_query,
                keys.index_select(0, block.key_nodes).transpose(0, 1)[None],
                values.index_select(0, block.key_nodes).transpose(0, 1)[None],
                block.repeat_mask(heads_per_key),
                scale,
                sinks,
            )
            for block_query, block in zip(block_queries, blocks, strict=True)
        ]
        by_query: Tensor = torch.cat(outputs, 2).unflatten(2, (-1, heads_per_key))
        return by_query.transpose(1, 2).flatten(2, 3)


def _attend_in_block(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, sinks: Tensor | None
) -> Tensor:
    """Attend with torch's own kernels. They know no sinks, so a sink becomes one more key, of value zero.

    That key is 1 in a new dimension, in which all other keys are 0 and each query holds its head's sink.
    """
    if sinks is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)
    _, key_heads, rows, head_dim = query.shape
    scale = scale or head_dim**-0.5
    sinks_by_key_head = sinks.view(key_heads, -1)
    query = pad(query, (0, _SINK_DIMENSIONS))
    query[..., -1] = sinks_by_key_head.repeat(1, rows // sinks_by_key_head.shape[1]) / scale
    key = pad(key, (0, _SINK_DIMENSIONS, 0, 1))
    key[..., -1, -1] = 1
    value = pad(value, (0, _SINK_DIMENSIONS, 0, 1))
    output = scaled_dot_product_attention(query, key, value, pad(mask, (0, 1)), scale=scale)
    return output[..., :-_SINK_DIMENSIONS]


def compute_tree_logits(
    model: PreTrainedModel,
    tokens: Sequence[int],
    spans: Sequence[Span],
    wanted: Sequence[int],
    pool: KeyValuePool,
    position_ids: Tensor | None = None,
) -> Tensor:
    """Run the spans' new nodes, and return the next-token logits of the `wanted` ones, [wanted, vocab].

    `tokens` are those of the new nodes. Without `position_ids`, a node's position is its depth.
    """
    device = model.device
    nodes = [node for span in spans for node in span.new_nodes]
    if position_ids is None:
        depths = [position for span in spans for position in span.new_positions]
        position_ids = torch.tensor([depths], device=device)
    row_of_node = {node: row for row, node in enumerate(nodes)}
    plan = _CachedPlan(
        new_nodes=torch.tensor(nodes, device=device),
        span_groups=list(_group_spans(spans)),
        pool=pool,
    )
    output = model(
        input_ids=torch.tensor([tokens], device=device),
        position_ids=position_ids,
        logits_to_keep=torch.tensor([row_of_node[node] for node in wanted], dtype=torch.long, device=device),
        use_cache=False,
        tree_plan=plan,
    )
    logits: Tensor = output.logits.squeeze(0)
    return logits.float()


def _estimate_cost(queries: int, keys: int) -> int:
    return (queries + _FETCH_COST) * keys + _BLOCK_COST


def _group_spans(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """Add each span to the current block, unless a block of its own would be cheaper."""
    group: list[Span] = []
    keys: set[int] = set()
    queries = 0
    for span in spans:
        merged_keys = keys.union(span.path)
        cost_together = _estimate_cost(queries + span.new_count, len(merged_keys))
        cost_apart = _estimate_cost(queries, len(keys)) + _estimate_cost(span.new_count, len(span.path))
        if group and cost_together > cost_apart:
            yield group
            group = []
            merged_keys = set(span.path)
            queries = 0
        group.append(span)
        keys = merged_keys
        queries += span.new_count
    yield group


def _build_block(
    spans: Sequence[Span], window: int | None, dtype: torch.dtype, device: torch.device
) -> _Block:
    paths = [
        np.asarray(span.path[-(span.new_count + window - 1) :] if window else span.path) for span in spans
    ]
    key_nodes = np.unique(np.concatenate(paths))
    mask = np.full((sum(span.new_count for span in spans), len(key_nodes)), -np.inf, dtype=np.float32)
    row = 0
    for span, path in zip(spans, paths, strict=True):
        cached_count = len(path) - span.new_count
        is_visible = np.tri(span.new_count, len(path), cached_count, dtype=bool)
        if window:
            is_visible &= ~np.tri(span.new_count, len(path), cached_count - window, dtype=bool)
        mask[row : row + span.new_count, np.searchsorted(key_nodes, path)] = np.where(is_visible, 0, -np.inf)
        row += span.new_count
    return _Block(torch.from_numpy(key_nodes).to(device), torch.from_numpy(mask).to(device, dtype))
