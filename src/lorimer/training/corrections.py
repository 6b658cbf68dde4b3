"""What keeps an update honest when its tokens came from other weights, and near to where it began."""

import math

import torch
from torch import Tensor

from lorimer.training.settings import Importance


def importance_weights(log_ratios: Tensor, kind: Importance, cap: float) -> tuple[Tensor, Tensor]:
    """From log(trainer / engine), each token's weight, and whether the cap changed it.

    One ratio covers both stale weights and an engine that computes a little differently.
    """
    if kind == "none":
        return torch.ones_like(log_ratios), torch.zeros_like(log_ratios, dtype=torch.bool)
    ratios = log_ratios.clamp(max=math.log(cap)).exp()
    if kind == "truncate":
        return ratios, log_ratios > math.log(cap)
    is_outside = log_ratios.abs() > math.log(cap)
    return ratios.masked_fill(is_outside, 0), is_outside


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """r - log r - 1 with r = reference / policy: unbiased, and never negative."""
    log_ratios = reference - logprobs
    return log_ratios.exp() - log_ratios - 1
