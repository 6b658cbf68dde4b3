"""What is believed of a pass rate: a Beta posterior, kept as the chances of equal cells from 0 to 1."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc

from lorimer.core.records import PassRate
from lorimer.curriculum.actions import frontier_score

Chances = NDArray[np.float64]

# Jeffreys' prior: most real tasks are passed nearly always or nearly never.
_PRIOR = 0.5
EDGES = np.linspace(0, 1, 51)
RATES = (EDGES[:-1] + EDGES[1:]) / 2
SCORES = np.array([frontier_score(rate) for rate in RATES])


def passes_and_failures(rate: PassRate) -> tuple[float, float]:
    passes = min(max(rate.reward_sum, 0), rate.attempts)
    return passes, rate.attempts - passes


def beliefs(rates: Sequence[PassRate]) -> Chances:
    """One row for each."""
    counts = np.array([passes_and_failures(rate) for rate in rates]).reshape(-1, 2) + _PRIOR
    distinct, rows = np.unique(counts, axis=0, return_inverse=True)
    chances: Chances = np.diff(betainc(distinct[:, :1], distinct[:, 1:], EDGES))[rows.ravel()]
    return chances


def allocate_probes(rates: Mapping[str, PassRate], probes: int) -> Counter[str]:
    """Each goes where it is expected to take most off a posterior's variance. Untried tasks come first."""

    def priority(task: str, planned: int) -> tuple[bool, float, str]:
        passes, failures = (count + _PRIOR for count in passes_and_failures(rates[task]))
        total = passes + failures
        variance = passes * failures / (total**2 * (total + 1))
        gain = variance * total / ((total + planned) * (total + planned + 1))
        return bool(rates[task].attempts or planned), -gain, task

    given: Counter[str] = Counter()
    queue = sorted(priority(task, 0) for task in rates)
    for _ in range(probes if queue else 0):
        given[task := queue[0][2]] += 1
        heapq.heapreplace(queue, priority(task, given[task]))
    return given
