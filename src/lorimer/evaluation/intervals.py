"""Rates, means and changes with 95% intervals. Episodes of one task are alike, so tasks are the unit."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from lorimer.core.records import Record
from lorimer.evaluation.batch_scores import EpisodeScore

TAIL = 0.025
_NO_SPREAD = 1e-9
# A task, and one value measured on it.
Measurement = tuple[str, float]


class Estimate(Record):
    value: float
    low: float
    high: float


class MeanEstimate(Record):
    """A mean of counts, such as tokens. Nothing bounds it, so one task gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None


def wilson_interval(rate: float, trials: float, tail: float = TAIL) -> Estimate:
    z = -float(ndtri(tail))
    centre = (rate + z**2 / (2 * trials)) / (1 + z**2 / trials)
    reach = z * math.sqrt(rate * (1 - rate) / trials + z**2 / (4 * trials**2)) / (1 + z**2 / trials)
    return Estimate(value=rate, low=max(min(centre - reach, rate), 0), high=min(max(centre + reach, rate), 1))


def t_quantile(tasks: int, tail: float = TAIL) -> float:
    return -float(stdtrit(tasks - 1, tail))


def estimate_rate(values: Iterable[Measurement], episodes: int, tail: float = TAIL) -> Estimate:
    """The mean of values from 0 to 1.

    Wilson's interval, at the number of independent episodes that the spread between tasks suggests,
    shrunk where few tasks leave that spread in doubt (Korn and Graubard, 1998).
    """
    rate, error, tasks = _mean_and_error(values)
    trials: float = tasks
    if tasks > 1 and 0 < rate < 1:
        independent = min(rate * (1 - rate) / error**2 if error else math.inf, episodes)
        trials = max(independent * (float(ndtri(tail)) / t_quantile(tasks, tail)) ** 2, tasks)
    return wilson_interval(min(max(rate, 0), 1), trials, tail)


def estimate_pass_rate(episodes: Sequence[EpisodeScore]) -> Estimate:
    return estimate_rate(((one.task, one.passed) for one in episodes), len(episodes))


def estimate_mean(values: Iterable[Measurement]) -> MeanEstimate:
    mean, error, tasks = _mean_and_error(values)
    if tasks < 2:
        return MeanEstimate(value=mean)
    reach = t_quantile(tasks) * error
    return MeanEstimate(value=mean, low=max(mean - reach, 0), high=mean + reach)


def estimate_change(value: float, error: float, tasks: int, episodes: int) -> Estimate:
    """A difference of two pass rates, with Student's interval. `episodes` are those of the smaller side.

    Where outcomes seldom differ, their spread says too little. What did not turn up once in n may
    still be as common as 3 in n, so the interval reaches at least that far.
    """
    least = 3 / (episodes if error > _NO_SPREAD else tasks)
    reach = max(t_quantile(tasks) * error, least) if tasks > 1 else math.inf
    return Estimate(value=value, low=max(value - reach, -1), high=min(value + reach, 1))


def estimate_mean_change(changes: Sequence[float], episodes: int) -> Estimate:
    """From each task's own change."""
    mean, error, tasks = _mean_and_error((str(at), one) for at, one in enumerate(changes))
    return estimate_change(mean, error, tasks, episodes)


def mean_by_task(values: Iterable[Measurement]) -> dict[str, float]:
    return {task: sum(own) / len(own) for task, own in _gathered(values).items()}


def _gathered(values: Iterable[Measurement]) -> dict[str, list[float]]:
    gathered = defaultdict(list)
    for task, value in values:
        gathered[task].append(value)
    return gathered


def _mean_and_error(values: Iterable[Measurement]) -> tuple[float, float, int]:
    tasks = _gathered(values).values()
    sums: NDArray[np.float64] = np.array([sum(own) for own in tasks], float)
    counts = np.array([len(own) for own in tasks])
    mean = float(sums.sum() / counts.sum())
    spread = float(((sums - mean * counts) ** 2).sum()) * len(tasks) / max(len(tasks) - 1, 1)
    return mean, math.sqrt(spread) / int(counts.sum()), len(tasks)
