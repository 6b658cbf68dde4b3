"""This module estimates rates, means and changes, each with a 95% confidence interval.

Episodes of one task are correlated, so every interval takes tasks, not episodes, as the independent unit.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from lorimer.core.records import Record
from lorimer.evaluation.batch_scores import EpisodeScore

# The probability that a 95% interval leaves out at each end.
TAIL = 0.025
# A standard error below this is zero, apart from rounding.
_ZERO_ERROR = 1e-9

# A task's name, and one value that was measured on that task.
Measurement = tuple[str, float]


class Estimate(Record):
    """An estimate is a value with the two ends of its confidence interval."""

    value: float
    low: float
    high: float

    def rescale(self, factor: float, offset: float = 0.0) -> "Estimate":
        """Return the estimate of `offset + factor * value`, for a positive factor."""
        return Estimate(
            value=offset + factor * self.value,
            low=offset + factor * self.low,
            high=offset + factor * self.high,
        )


class ScoreRange(NamedTuple):
    """A score range says where some scores lie. Methods for rates work on scores that it has normalized."""

    lowest: float = 0.0
    span: float = 1.0

    def normalize(self, score: float) -> float:
        return (score - self.lowest) / self.span


class MeanEstimate(Record):
    """A mean estimate is a mean of counts, such as tokens.

    Nothing bounds a count, so a single task gives no interval.
    """

    value: float
    low: float | None = None
    high: float | None = None


class _ClusteredMean(NamedTuple):
    mean: float
    standard_error: float
    tasks: int


def wilson_interval(rate: float, trials: float, tail: float = TAIL) -> Estimate:
    """Return Wilson's score interval for a rate that was observed over independent trials."""
    z = -float(ndtri(tail))
    denominator = 1 + z**2 / trials
    centre = (rate + z**2 / (2 * trials)) / denominator
    half_width = z * math.sqrt(rate * (1 - rate) / trials + z**2 / (4 * trials**2)) / denominator

    # Rounding must not put the rate outside its own interval.
    low = min(centre - half_width, rate)
    high = max(centre + half_width, rate)
    return Estimate(value=rate, low=max(low, 0), high=min(high, 1))


def t_quantile(tasks: int, tail: float = TAIL) -> float:
    """Return the critical value of Student's t distribution for a mean over this many tasks."""
    return -float(stdtrit(tasks - 1, tail))


def estimate_rate(measurements: Iterable[Measurement], episodes: int, tail: float = TAIL) -> Estimate:
    """Estimate the mean of values that lie between 0 and 1.

    This is Wilson's interval at an effective sample size: the number of independent episodes that the
    variance between tasks suggests. That size is reduced where there are too few tasks to know the
    variance well (Korn and Graubard, 1998).
    """
    rate, error, tasks = _compute_clustered_mean(measurements)
    trials: float = tasks
    if tasks > 1 and 0 < rate < 1:
        effective_size = rate * (1 - rate) / error**2 if error else math.inf
        few_tasks_correction = (float(ndtri(tail)) / t_quantile(tasks, tail)) ** 2
        trials = max(min(effective_size, episodes) * few_tasks_correction, tasks)
    return wilson_interval(min(max(rate, 0), 1), trials, tail)


def estimate_pass_rate(episodes: Sequence[EpisodeScore]) -> Estimate:
    return estimate_rate(((episode.task, episode.passed) for episode in episodes), len(episodes))


def is_binary(scores: Iterable[float]) -> bool:
    return all(score in (0, 1) for score in scores)


def find_range(scores: Collection[float]) -> ScoreRange:
    """Return the range of the scores. If they are all equal, it is widened to include 0 and 1."""
    lowest = min(scores, default=0.0)
    highest = max(scores, default=0.0)
    if math.isclose(lowest, highest):
        lowest = min(lowest, 0.0)
        highest = max(highest, 1.0)
    return ScoreRange(lowest, highest - lowest)


def estimate_score(measurements: Collection[Measurement], tail: float = TAIL) -> Estimate:
    """Estimate the mean of scores that may be any numbers, such as shaped rewards.

    Student's interval is too short on the side of a rare value, such as an occasional success or penalty.
    Wilson's interval over the range of the scores allows for that, but assumes that no score lies outside
    the range. So each end is taken from whichever of the two reaches further.
    """
    scores = [score for _, score in measurements]
    if is_binary(scores):
        return estimate_rate(measurements, len(scores), tail)

    mean, error, tasks = _compute_clustered_mean(measurements)
    lowest, span = find_range(scores)
    if error <= _ZERO_ERROR * span:  # With no variance between tasks, each task counts as a single trial.
        lowest, span = find_range([*scores, 0, 1] if tasks == 1 else scores)
        rate = min(max((mean - lowest) / span, 0), 1)
        bounded = wilson_interval(rate, tasks, tail).rescale(span, lowest)
        return Estimate(value=mean, low=min(bounded.low, mean), high=max(bounded.high, mean))

    half_width = t_quantile(tasks, tail) * error
    rate = (mean - lowest) / span
    trials = rate * (1 - rate) * (float(ndtri(tail)) * span / half_width) ** 2
    bounded = wilson_interval(rate, trials, tail).rescale(span, lowest)
    low = min(mean - half_width, bounded.low)
    high = max(mean + half_width, bounded.high)

    # Scores between 0 and 1 may be at either end on 3 tasks in n, even if none of these n showed that.
    if min(scores) >= 0 and max(scores) <= 1:
        unseen_share = 3 / (tasks + 3)
        low = min(low, mean * (1 - unseen_share))
        high = max(high, mean + (1 - mean) * unseen_share)

    # Scores that were never negative are taken to be unable to be, and likewise for those above 1.
    if min(scores) >= 0:
        low = max(low, 0)
    if max(scores) <= 1:
        high = min(high, 1)
    return Estimate(value=mean, low=low, high=high)


def estimate_mean(measurements: Iterable[Measurement]) -> MeanEstimate:
    """Estimate the mean of counts, with Student's interval."""
    mean, error, tasks = _compute_clustered_mean(measurements)
    if tasks < 2:
        return MeanEstimate(value=mean)
    half_width = t_quantile(tasks) * error
    return MeanEstimate(value=mean, low=max(mean - half_width, 0), high=mean + half_width)


def estimate_change(value: float, error: float, tasks: int, episodes: int) -> Estimate:
    """Put Student's interval around a difference of two means of scores that lie between 0 and 1.

    `error` is the difference's standard error, and `episodes` counts those of the smaller side. Where
    outcomes seldom differ, their variance understates the uncertainty. An event that did not occur in n
    trials may still be as common as 3 in n, so the interval is never narrower than that.
    """
    min_half_width = 3 / (episodes if error > _ZERO_ERROR else tasks)
    half_width = max(t_quantile(tasks) * error, min_half_width) if tasks > 1 else math.inf
    return Estimate(value=value, low=max(value - half_width, -1), high=min(value + half_width, 1))


def estimate_mean_change(changes: Sequence[float], episodes: int, span: float = 1.0) -> Estimate:
    """Estimate a difference of two means from the change on each task. `span` is that of the scores."""
    measurements = ((str(index), change / span) for index, change in enumerate(changes))
    mean, error, tasks = _compute_clustered_mean(measurements)
    return estimate_change(mean, error, tasks, episodes).rescale(span)


def mean_by_task(measurements: Iterable[Measurement]) -> dict[str, float]:
    return {task: sum(values) / len(values) for task, values in _group_by_task(measurements).items()}


def _group_by_task(measurements: Iterable[Measurement]) -> dict[str, list[float]]:
    values_by_task = defaultdict(list)
    for task, value in measurements:
        values_by_task[task].append(value)
    return values_by_task


def _compute_clustered_mean(measurements: Iterable[Measurement]) -> _ClusteredMean:
    """Return the mean of all values, with a standard error that treats each task as one cluster."""
    clusters = _group_by_task(measurements).values()
    tasks = len(clusters)
    sums = np.array([sum(values) for values in clusters], float)
    counts = np.array([len(values) for values in clusters])

    mean = float(sums.sum() / counts.sum())
    squared_residuals = float(((sums - mean * counts) ** 2).sum())
    variance_of_sum = squared_residuals * tasks / max(tasks - 1, 1)
    return _ClusteredMean(mean, math.sqrt(variance_of_sum) / int(counts.sum()), tasks)
