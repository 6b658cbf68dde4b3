"""This module holds PPO (arXiv 1707.06347), which takes its advantages from a value head."""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lorimer.training.algorithms.base import Algorithm

if TYPE_CHECKING:
    from torch import Tensor

    from lorimer.training.minibatch import Minibatch

_EPSILON = 1e-6


class PPO(Algorithm):
    """PPO gives each token an advantage of its own, by generalised advantage estimation (GAE)."""

    name = "ppo"
    compares_within_groups = False
    needs_value_head = True

    def compute_advantages(
        self, group_rewards: Sequence[float], batch_rewards: Sequence[float]
    ) -> list[float]:
        """Return placeholders, which `apply_values` replaces."""
        return [0.0] * len(group_rewards)

    def apply_values(self, minibatches: Sequence["Minibatch"], shuffle: random.Random | None) -> None:
        import torch

        for minibatch in minibatches:
            assert minibatch.old_values is not None
            rewards = [episode.reward for episode in minibatch.episodes]
            if shuffle:
                rewards = shuffle.sample(rewards, len(rewards))
            episodes = zip(minibatch.old_values.split(minibatch.token_counts), rewards, strict=True)
            estimates = [self._compute_gae(values, reward) for values, reward in episodes if len(values)]
            minibatch.advantages = torch.cat(estimates)
            minibatch.returns = minibatch.advantages + minibatch.old_values

        if self.settings.advantage_scale != "none":
            all_advantages = torch.cat([minibatch.advantages for minibatch in minibatches])
            mean = all_advantages.mean()
            scale = all_advantages.std(correction=0) + _EPSILON
            for minibatch in minibatches:
                minibatch.advantages = (minibatch.advantages - mean) / scale

    def _compute_gae(self, values: "Tensor", reward: float) -> "Tensor":
        """Return the advantages of one episode's sampled tokens. The reward comes with the last token."""
        import numpy as np
        from scipy.signal import lfilter

        discount = self.settings.discount
        estimates = values.double().numpy()
        td_errors = np.append(discount * estimates[1:], reward) - estimates
        # Run backwards, this filter computes A[t] = td_errors[t] + discount * gae_lambda * A[t + 1].
        backwards = lfilter([1], [1, -discount * self.settings.gae_lambda], td_errors[::-1])
        return values.new_tensor(backwards[::-1].copy())
