"""Losses, summed over tokens. The trainer divides by the tokens of the whole batch."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lorimer.model.attention import tree_logits
from lorimer.training.packing import Pack

_CLIP_BELOW = 0.2
_CLIP_ABOVE = 0.28


def target_logprobs(model: PreTrainedModel, pack: Pack, temperature: float) -> Tensor:
    """[sampled tokens]"""
    nodes = list(dict.fromkeys(pack.context_nodes))
    row_of = {node: row for row, node in enumerate(nodes)}
    logits = tree_logits(model, pack.tree, pack.spans, nodes)
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    return logprobs[[row_of[node] for node in pack.context_nodes], pack.targets]


def clipped_loss(logprobs: Tensor, pack: Pack) -> Tensor:
    ratio = (logprobs - logprobs.new_tensor(pack.sampled_logprobs)).exp()
    advantages = logprobs.new_tensor(pack.advantages)
    clipped = ratio.clamp(1 - _CLIP_BELOW, 1 + _CLIP_ABOVE)
    return -torch.minimum(ratio * advantages, clipped * advantages).sum()


def imitation_loss(logprobs: Tensor, pack: Pack) -> Tensor:
    return -logprobs.sum()
