"""This module holds GRPO (arXiv 2402.03300), which compares each episode with the others of its group."""

import statistics
from collections.abc import Sequence

from lorimer.training.algorithms.base import Algorithm

_EPSILON = 1e-6


class GRPO(Algorithm):
    """GRPO's advantage is a reward minus its group's mean, divided by a standard deviation."""

    name = "grpo"

    def compute_advantages(
        self, group_rewards: Sequence[float], batch_rewards: Sequence[float]
    ) -> list[float]:
        match self.settings.advantage_scale:
            case "group":
                scale = statistics.stdev(group_rewards) + _EPSILON
            case "batch":
                scale = statistics.stdev(batch_rewards) + _EPSILON
            case "none":
                scale = 1

        mean = statistics.fmean(group_rewards)
        return [(reward - mean) / scale for reward in group_rewards]
