"""This module estimates pass rates, with their uncertainty, from a few episodes.

A task's pass rate has the posterior Beta(passes + 1/2, failures + 1/2). The interval from 0 to 1 is cut into
50 equal bins, and a posterior is held as the probability of each bin, so an expectation is a dot product.
"""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc

from lorimer.core.records.tasks import PassRate
from lorimer.curriculum.actions import score_pass_rate

Probabilities = NDArray[np.float64]

# This is Jeffreys' prior. Most real tasks are passed nearly always or nearly never.
_PRIOR_COUNT = 0.5

BIN_EDGES = np.linspace(0, 1, 51)
BIN_RATES = (BIN_EDGES[:-1] + BIN_EDGES[1:]) / 2
BIN_SCORES = np.array([score_pass_rate(rate) for rate in BIN_RATES])


def count_outcomes(rate: PassRate) -> tuple[float, float]:
    """Return the numbers of passes and of failures. A partial reward counts partly as each."""
    passes = min(max(rate.reward_sum, 0), rate.attempts)
    return passes, rate.attempts - passes


def compute_posteriors(rates: Sequence[PassRate]) -> Probabilities:
    """Return the posterior of each pass rate, with the shape [tasks, bins]."""
    parameters = np.array([count_outcomes(rate) for rate in rates]).reshape(-1, 2) + _PRIOR_COUNT
    # Many tasks have the same counts, so each distinct posterior is computed once.
    distinct, row_of_task = np.unique(parameters, axis=0, return_inverse=True)
    alpha = distinct[:, :1]
    beta = distinct[:, 1:]
    posteriors: Probabilities = np.diff(betainc(alpha, beta, BIN_EDGES))[row_of_task.ravel()]
    return posteriors


def compute_variance_reduction(rate: PassRate, planned: int) -> float:
    """Return how much one more probe, after `planned` others, should lower the posterior's variance."""
    passes, failures = count_outcomes(rate)
    alpha = passes + _PRIOR_COUNT
    beta = failures + _PRIOR_COUNT
    total = alpha + beta
    variance = alpha * beta / (total**2 * (total + 1))
    return variance * total / ((total + planned) * (total + planned + 1))


class _ProbePriority(NamedTuple):
    """The task with the smallest priority gets the next probe."""

    is_tried: bool
    variance_change: float
    task: str


def allocate_probes(rates: Mapping[str, PassRate], probes: int) -> Counter[str]:
    """Share out probes among tasks, and return how many each task gets.

    Untried tasks come first. After that, each probe goes where it should lower a variance the most.
    """
    allocation: Counter[str] = Counter()
    if not rates:
        return allocation

    def prioritize(task: str) -> _ProbePriority:
        planned = allocation[task]
        is_tried = bool(rates[task].attempts or planned)
        return _ProbePriority(is_tried, -compute_variance_reduction(rates[task], planned), task)

    heap = sorted(map(prioritize, rates))
    for _ in range(probes):
        task = heap[0].task
        allocation[task] += 1
        heapq.heapreplace(heap, prioritize(task))
    return allocation
