"""Attention over a prefix tree: each node sees its ancestors and itself, exactly as in a plain sequence.

A forward pass is given a `tree_plan`, which does the work for each layer.
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

TREE_ATTENTION = "lorimer_tree"


class AttentionPlan(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From [1, heads, nodes, dim] to [1, nodes, heads, dim]."""


@torch.compiler.disable  # each pass has another plan, which a compiled layer must not depend on
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_plan: AttentionPlan,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return tree_plan.attend(id(module), query, key, value, scaling), None


AttentionInterface.register(TREE_ATTENTION, _attend)
