"""This module fits what an action does to a pass rate, from the rewrites that have been measured.

The model of one action is

    child's rate = clip(parent's rate + shift + Normal(0, noise^2), 0, 1)
    shift        ~ Normal(the paper's shift, 0.15^2)
    log(noise)   ~ Normal(log(0.1), 1)

The posterior of (shift, noise) is computed on a grid. Both rates are known only through a few episodes, so
the likelihood sums over the bins that each of them may be in.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, softmax

from lorimer.core.records.tasks import PassRate
from lorimer.curriculum.actions import Action, get_paper_shift
from lorimer.curriculum.posterior import (
    BIN_EDGES,
    BIN_RATES,
    Probabilities,
    compute_posteriors,
    count_outcomes,
)

# Each pair holds the episodes of a parent and of its rewrite, both sampled from the same weights.
RewritePairs = Sequence[tuple[PassRate, PassRate]]

_GRID = np.meshgrid(np.linspace(-1, 1, 81), [0.03, 0.1, 0.2, 0.4])
_GRID_SHIFTS = _GRID[0].ravel()
_GRID_NOISES = _GRID[1].ravel()
_SHIFT_PRIOR_STD = 0.15
_NOISE_PRIOR_MEDIAN = 0.1
_TINY = 1e-300  # keeps a logarithm finite


@dataclass(frozen=True)
class Effect:
    """An effect is the posterior mean of what one action does to a pass rate."""

    shift: float
    transition: Probabilities  # [i, j] is the probability that a rate in bin i becomes a rate in bin j


def fit_effect(action: Action, pairs: RewritePairs) -> Effect:
    """Return an action's effect, given its measured rewrites. With none, the prior decides."""
    log_posterior = _compute_log_prior(action)
    if pairs:
        log_posterior += _compute_log_likelihood(pairs)
    weights = softmax(log_posterior)
    return Effect(
        shift=float(weights @ _GRID_SHIFTS), transition=np.tensordot(weights, _compute_transitions(), 1)
    )


def _compute_log_prior(action: Action) -> NDArray[np.float64]:
    """Return the log prior of each point of the grid, up to a constant."""
    shift_z = (_GRID_SHIFTS - get_paper_shift(action)) / _SHIFT_PRIOR_STD
    noise_z = np.log(_GRID_NOISES / _NOISE_PRIOR_MEDIAN)
    log_prior: NDArray[np.float64] = -0.5 * (shift_z**2 + noise_z**2)
    return log_prior


def _compute_log_likelihood(pairs: RewritePairs) -> list[float]:
    """Return the log likelihood of the children's episodes at each point of the grid, up to a constant."""
    parent_posteriors = compute_posteriors([parent for parent, _ in pairs])  # [pairs, bins]
    child_outcomes = np.array([count_outcomes(child) for _, child in pairs])  # [pairs, 2]
    child_likelihoods = softmax(child_outcomes @ np.log([BIN_RATES, 1 - BIN_RATES]), axis=1)  # [pairs, bins]

    log_likelihoods = []
    for transition in _compute_transitions():
        predicted_children = parent_posteriors @ transition
        likelihood_of_pair = (predicted_children * child_likelihoods).sum(axis=1)
        log_likelihoods.append(np.log(likelihood_of_pair + _TINY).sum())
    return log_likelihoods


@cache
def _compute_transitions() -> Probabilities:
    """Return the transition matrix of each point of the grid, with the shape [grid, bins, bins]."""
    # The outer edges are infinite, so that the first and last bins take in whatever is clipped.
    edges = np.concatenate([[-np.inf], BIN_EDGES[1:-1], [np.inf]])
    means = BIN_RATES[None, :, None] + _GRID_SHIFTS[:, None, None]
    transitions: Probabilities = np.diff(ndtr((edges - means) / _GRID_NOISES[:, None, None]))
    return transitions
