"""This module lists the algorithms that `train.algorithm` can name."""

from lorimer.training.algorithms.base import Algorithm
from lorimer.training.algorithms.grpo import GRPO
from lorimer.training.algorithms.gspo import GSPO
from lorimer.training.algorithms.ppo import PPO

_CLASSES: list[type[Algorithm]] = [GRPO, GSPO, PPO]

ALGORITHMS = {algorithm.name: algorithm for algorithm in _CLASSES}


def choose_algorithm(name: str | None, has_experts: bool = False) -> type[Algorithm]:
    """Return the algorithm of that name, or without a name the default for the model."""
    if name:
        return ALGORITHMS[name]
    return GSPO if has_experts else GRPO
