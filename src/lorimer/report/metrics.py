"""This module lists the figures that a page shows for its episodes: pass rate, mean reward and parts."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from lorimer.evaluation.batch_scores import EpisodeScore
from lorimer.evaluation.intervals import Estimate, find_range
from lorimer.evaluation.rewards import (
    MEAN_REWARD,
    PASS_RATE,
    Measure,
    choose_measure,
    collect_parts,
    has_passes,
)
from lorimer.report.results import PassCount

# Each part gets charts and columns, so a reward with a new name for each task would fill the page.
_MAX_PARTS = 16


@dataclass(frozen=True)
class Metric:
    """A metric is a mean over episodes. Their own values lie from `low` to `high`."""

    key: str
    """This names the metric in the page's address."""
    title: str
    measure: Measure
    """This says how the metric is formatted. A part is formatted like a mean reward."""
    low: float = 0.0
    high: float = 1.0
    part: str | None = None

    def read(self, episode: EpisodeScore) -> float | None:
        """Return an episode's value, or None if it lacks this part."""
        if self.part is not None:
            return episode.parts.get(self.part)
        return float(episode.passed) if self.measure == PASS_RATE else episode.reward

    def compute_mean(self, episodes: Sequence[EpisodeScore]) -> float | None:
        values = [value for value in map(self.read, episodes) if value is not None]
        return statistics.fmean(values) if values else None

    def select(self, count: PassCount) -> Estimate | None:
        if self.part is not None:
            return count.parts.get(self.part)
        return count.rate if self.measure == PASS_RATE else count.reward


def list_metrics(episodes: Sequence[EpisodeScore], training: Sequence[EpisodeScore] = ()) -> list[Metric]:
    """Return the metrics that mean something for these episodes. A run is judged by the first.

    If only the `training` episodes have shaped rewards, the mean reward follows the pass rate.
    """
    metrics = []
    if choose_measure(episodes) == MEAN_REWARD:
        metrics.append(_build_reward_metric(episodes))
    if has_passes(episodes):
        metrics.append(Metric("passed", PASS_RATE, PASS_RATE))
    if choose_measure(episodes) == PASS_RATE and choose_measure(training) == MEAN_REWARD:
        metrics.append(_build_reward_metric([*episodes, *training]))

    commonest_first = sorted(collect_parts(episodes).items(), key=lambda part: -len(part[1]))
    # Where one source gave every part, a title like "function/format" can do without the source.
    has_one_source = len({name.partition("/")[0] for name, _ in commonest_first}) == 1
    for name, measurements in commonest_first[:_MAX_PARTS]:
        lowest, span = find_range([value for _, value in measurements])
        title = name.split("/", 1)[-1] if has_one_source else name
        metrics.append(Metric(f"part:{name}", title, MEAN_REWARD, lowest, lowest + span, part=name))
    return metrics


def _build_reward_metric(episodes: Sequence[EpisodeScore]) -> Metric:
    lowest, span = find_range([episode.reward for episode in episodes])
    return Metric("reward", MEAN_REWARD, MEAN_REWARD, lowest, lowest + span)
