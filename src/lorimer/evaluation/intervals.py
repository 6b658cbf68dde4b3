"""Pass rates and gains with 95% intervals. Episodes of one task are alike, so tasks are the unit."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

from lorimer.records import Episode

_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def wilson(rate: float, trials: float) -> Estimate:
    centre = (rate + _Z**2 / (2 * trials)) / (1 + _Z**2 / trials)
    reach = _Z * math.sqrt(rate * (1 - rate) / trials + _Z**2 / (4 * trials**2)) / (1 + _Z**2 / trials)
    return Estimate(rate, max(min(centre - reach, rate), 0.0), min(max(centre + reach, rate), 1.0))


def pass_rate(episodes: Sequence[Episode]) -> Estimate:
    """Wilson's interval, at the number of independent episodes that the spread between tasks suggests."""
    tasks = _outcomes(episodes).values()
    rate = statistics.fmean(episode.passed for episode in episodes)
    trials: float = len(tasks)
    if len(tasks) > 1 and 0 < rate < 1:
        spread = sum((sum(own) - rate * len(own)) ** 2 for own in tasks) / len(episodes) ** 2
        spread *= len(tasks) / (len(tasks) - 1)
        independent = rate * (1 - rate) / spread if spread else math.inf
        trials = min(max(independent, len(tasks)), len(episodes))
    return wilson(rate, trials)


def gain(before: Sequence[Episode], after: Sequence[Episode]) -> Estimate:
    """The change in pass rate, with Student's interval over each task's own change."""
    old, new = _outcomes(before), _outcomes(after)
    value = pass_rate(after).value - pass_rate(before).value
    changes = [statistics.fmean(new[task]) - statistics.fmean(old[task]) for task in old if task in new]
    if len(changes) < 2:
        return Estimate(value, -1.0, 1.0)
    error = statistics.stdev(changes) / math.sqrt(len(changes))
    # When all tasks moved alike there is no spread to go by; the rule of three bounds what was missed.
    reach = float(stdtrit(len(changes) - 1, 0.975)) * error if error else 3 / len(changes)
    return Estimate(value, max(value - reach, -1.0), min(value + reach, 1.0))


def _outcomes(episodes: Sequence[Episode]) -> dict[str, list[bool]]:
    outcomes = defaultdict(list)
    for episode in episodes:
        outcomes[episode.task].append(episode.passed)
    return outcomes
