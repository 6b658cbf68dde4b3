"""This module defines what the trainer asks of an RL algorithm."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

if TYPE_CHECKING:
    from torch import Tensor

    from lorimer.training.minibatch import Minibatch
    from lorimer.training.settings import TrainConfig

Average = Literal["token", "episode"]


class Algorithm(ABC):
    """An Algorithm turns rewards into advantages, and advantages into a loss.

    A subclass must give `name` and `compute_advantages`. The defaults of the rest make a clipped policy
    gradient with one probability ratio for each token. The name of any other method that a subclass adds
    must start with an underscore, so that the contract test can catch a misspelt override.

    `self.settings` is the config's [train] section. A new setting is a new field of `TrainConfig`.
    """

    name: ClassVar[str]
    """The value of `train.algorithm` that selects it."""

    default_clip: ClassVar[tuple[float, float]] = (0.2, 0.28)
    """How far below and above 1 a ratio is clipped, unless `train.clip_low` or `train.clip_high` is set."""

    default_average: ClassVar[Average] = "token"
    """Whether each token or each episode counts equally, unless `train.average` is set."""

    compares_within_groups: ClassVar[bool] = True
    """Whether it learns from the differences within a group. If so, a group needs two episodes or more, and
    a flat group (one whose rewards are all equal) has advantages of 0."""

    needs_value_head: ClassVar[bool] = False
    """Whether the trainer adds a value head. If so, it calls `apply_values` and `compute_value_loss`."""

    def __init__(self, settings: "TrainConfig") -> None:
        self.settings = settings

    @abstractmethod
    def compute_advantages(
        self, group_rewards: Sequence[float], batch_rewards: Sequence[float]
    ) -> list[float]:
        """Return the advantage of each episode of one group. All of an episode's tokens share it.

        `batch_rewards` are those of all the batch's episodes, for an algorithm that normalises over them.
        If `compares_within_groups` is true, the group has at least two different rewards. The trainer uses
        the result as it is, so `train.advantage_scale` has an effect only if this method reads it.
        """

    def compute_loss_weights(self, token_counts: Sequence[int]) -> list[float]:
        """Return one weight for each episode. The loss is the sum of each token's loss times that weight.

        `token_counts` has the number of sampled tokens of each episode of a minibatch, and is never empty. It
        includes the episodes of skipped flat groups, so that skipping them does not change the gradient.
        `train.average` is applied here, so an override must read it if that setting is to have an effect.
        """
        average = self.settings.average or self.default_average
        if average == "token":
            return [1 / max(sum(token_counts), 1)] * len(token_counts)
        return [1 / (max(count, 1) * len(token_counts)) for count in token_counts]

    def pool_log_ratios(self, log_ratios: "Tensor", reply_ids: "Tensor") -> "Tensor":
        """Return the log of the probability ratio to use for each token. By default, that is its own.

        All three tensors are [tokens]. The tokens of one reply have the same number in `reply_ids`.
        """
        return log_ratios

    def compute_policy_loss(self, log_ratios: "Tensor", advantages: "Tensor") -> tuple["Tensor", "Tensor"]:
        """Return each token's loss, -min(r A, clip(r) A), and whether the clip removed its gradient.

        The ratio r is the token's probability now over its probability before the batch. It is 1, and so is
        never clipped, unless `train.minibatches` is above 1. All the tensors are [tokens].
        """
        default_low, default_high = self.default_clip
        lowest = 1 - (self.settings.clip_low or default_low)
        highest = 1 + (self.settings.clip_high or default_high)

        ratios = log_ratios.exp()
        unclipped = ratios * advantages
        clipped = ratios.clamp(lowest, highest) * advantages
        return -unclipped.minimum(clipped), clipped < unclipped

    def apply_values(self, minibatches: Sequence["Minibatch"], shuffle: random.Random | None) -> None:
        """Set the `advantages` and `returns` of each minibatch of a batch, from its `old_values`.

        `shuffle` is given under `train.shuffle_advantages`, a control in which nothing should be learnt.
        """
        raise NotImplementedError(f"{self.name} has a value head, so it must define apply_values")

    def compute_value_loss(self, values: "Tensor", returns: "Tensor") -> "Tensor":
        """Return the value head's loss for each token. All three tensors are [tokens]."""
        return (values - returns).square() / 2
