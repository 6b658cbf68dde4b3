"""GRPO's advantages. A group is one task under one harness, and its statistics are over whole episodes."""

import random
import statistics
from collections.abc import Sequence

_EPSILON = 1e-6


def group_advantages(rewards: Sequence[float]) -> list[float]:
    if is_flat(rewards):
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (spread + _EPSILON) for reward in rewards]


def is_flat(rewards: Sequence[float]) -> bool:
    """Equal rewards give no gradient, so a flat group need not be computed at all."""
    return min(rewards) == max(rewards)


def shuffled(advantages: Sequence[float], rng: random.Random) -> list[float]:
    """For a control: updates of the same size that say nothing about which episode did well."""
    return rng.sample(advantages, len(advantages))
