"""This module estimates the mean of a reward and of its parts, and decides what to call that mean.

If every reward is 0 or 1, their mean is the pass rate. Any other reward is shaped, and may be any number.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from lorimer.core.records import Record
from lorimer.core.records.episodes import EpisodeOutcome
from lorimer.evaluation.batch_scores import EpisodeScore
from lorimer.evaluation.intervals import Estimate, Measurement, estimate_score, is_binary

Measure = Literal["pass rate", "mean reward"]
PASS_RATE: Measure = "pass rate"
MEAN_REWARD: Measure = "mean reward"


class RewardStatistics(Record):
    """Reward statistics hold the mean reward of some episodes, and the mean of each of its parts."""

    mean: Estimate
    parts: dict[str, Estimate]
    """A part's mean is over the episodes that have that part."""


def choose_measure(episodes: Iterable[EpisodeScore | EpisodeOutcome], may_be_shaped: bool = False) -> Measure:
    """Say whether these episodes are summed up by their pass rate, or by their mean reward.

    A few episodes may all get 0 or 1 from a shaped reward, so a log's lines also go by `may_be_shaped`.
    """
    if may_be_shaped or not is_binary(episode.reward for episode in episodes):
        return MEAN_REWARD
    return PASS_RATE


def estimate_mean_reward(episodes: Sequence[EpisodeScore]) -> Estimate:
    """Estimate the mean reward. For rewards of 0 and 1, this equals the estimate of the pass rate."""
    return estimate_score([(episode.task, episode.reward) for episode in episodes])


def estimate_rewards(episodes: Sequence[EpisodeScore]) -> RewardStatistics:
    """Estimate the mean reward of at least one episode, and the mean of each part."""
    parts = {name: estimate_score(measurements) for name, measurements in collect_parts(episodes).items()}
    return RewardStatistics(mean=estimate_mean_reward(episodes), parts=parts)


def collect_parts(episodes: Iterable[EpisodeScore]) -> dict[str, list[Measurement]]:
    """Return the values of each part by its name, or nothing if the only part is the reward itself."""
    parts: dict[str, list[Measurement]] = defaultdict(list)
    differs_from_reward = False
    for episode in episodes:
        for name, value in episode.parts.items():
            parts[name].append((episode.task, value))
            differs_from_reward |= value != episode.reward and not episode.is_caught
    return dict(parts) if len(parts) > 1 or differs_from_reward else {}


def average_parts(episodes: Iterable[EpisodeScore]) -> dict[str, float]:
    """Return the mean of each part, without an interval."""
    parts = collect_parts(episodes)
    return {name: statistics.fmean(value for _, value in values) for name, values in parts.items()}


def has_passes(episodes: Sequence[EpisodeScore]) -> bool:
    """Say whether a pass rate means something here. Under a shaped reward, 1 must be full marks."""
    if choose_measure(episodes) == PASS_RATE:
        return True
    return max(episode.reward for episode in episodes) == 1
