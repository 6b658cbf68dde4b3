"""What an action does to a pass rate, fitted to the rewrites that have been measured.

A rewrite's rate is its parent's plus a shift plus noise, clipped to 0 and 1. The shift's prior is centred on
the paper's. Both rates are known only through a few episodes, and the fit allows for that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtr, softmax

from lorimer.core.records import PassRate
from lorimer.curriculum.actions import Action, published_shift
from lorimer.curriculum.posterior import EDGES, RATES, Chances, beliefs, passes_and_failures

_SHIFTS, _NOISES = (grid.ravel() for grid in np.meshgrid(np.linspace(-1, 1, 81), [0.03, 0.1, 0.2, 0.4]))
_DOUBT_OF_SHIFT = 0.15
_USUAL_NOISE = 0.1


@dataclass(frozen=True)
class Effect:
    """`moves[i, j]` is the chance that a rate in cell i becomes one in cell j."""

    shift: float
    moves: Chances


def fit(action: Action, measured: Sequence[tuple[PassRate, PassRate]]) -> Effect:
    """From pairs of a parent's episodes and its rewrite's, under the same weights."""
    evidence = -0.5 * (
        ((_SHIFTS - published_shift(action)) / _DOUBT_OF_SHIFT) ** 2 + np.log(_NOISES / _USUAL_NOISE) ** 2
    )
    if measured:
        counts = np.array([passes_and_failures(child) for _, child in measured])
        likelihood = softmax(counts @ np.log([RATES, 1 - RATES]), axis=1)
        parents = beliefs([parent for parent, _ in measured])
        evidence += [np.log((parents @ moves * likelihood).sum(axis=1) + 1e-300).sum() for moves in _moves()]
    weights = softmax(evidence)
    return Effect(float(weights @ _SHIFTS), np.tensordot(weights, _moves(), 1))


@cache
def _moves() -> Chances:
    """For each shift and noise."""
    edges = np.concatenate([[-np.inf], EDGES[1:-1], [np.inf]])
    centres = RATES[None, :, None] + _SHIFTS[:, None, None]
    moves: Chances = np.diff(ndtr((edges - centres) / _NOISES[:, None, None]))
    return moves
