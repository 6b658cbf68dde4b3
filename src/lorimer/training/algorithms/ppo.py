"""PPO (arXiv 1707.06347): advantages from a value head. Its policy loss is `grpo.clipped_loss`."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor

# The head shares the policy's layers, so its loss must be weighed against the policy's.
VALUE_WEIGHT = 0.5


def generalised_advantages(values: Tensor, reward: float, discount: float, gae_lambda: float) -> Tensor:
    """GAE over one episode's sampled tokens. The reward comes with the last."""
    before = values.double().numpy()
    errors = np.append(discount * before[1:], reward) - before
    return torch.from_numpy(lfilter([1], [1, -discount * gae_lambda], errors[::-1])[::-1].copy()).float()


def whitened(parts: Sequence[Tensor]) -> list[Tensor]:
    whole = torch.cat(list(parts))
    return [(part - whole.mean()) / (whole.std(correction=0) + 1e-6) for part in parts]


def value_loss(values: Tensor, returns: Tensor) -> Tensor:
    return (values - returns).square() / 2
