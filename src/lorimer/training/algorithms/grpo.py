"""GRPO (arXiv 2402.03300). A group is one task under one harness, and its statistics are over episodes."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from lorimer.core.records import is_flat
from lorimer.training.settings import AdvantageScale

CLIP = (0.2, 0.28)
_EPSILON = 1e-6


def advantages(groups: Sequence[Sequence[float]], scale: AdvantageScale = "group") -> list[list[float]]:
    """Each reward less its group's mean, over the group's or the batch's standard deviation."""
    everyone = [reward for group in groups for reward in group]

    def of(rewards: Sequence[float]) -> list[float]:
        if is_flat(rewards):
            return [0.0] * len(rewards)
        spread = (
            1 if scale == "none" else statistics.stdev(everyone if scale == "batch" else rewards) + _EPSILON
        )
        return [(reward - statistics.fmean(rewards)) / spread for reward in rewards]

    return list(map(of, groups))


def clipped_loss(log_ratios: Tensor, advantages: Tensor, clip: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """For each token: -min(r A, clip(r) A), and whether the clip took its gradient away."""
    ratios = log_ratios.exp()
    free, clipped = ratios * advantages, ratios.clamp(1 - clip[0], 1 + clip[1]) * advantages
    return -torch.minimum(free, clipped), clipped < free
