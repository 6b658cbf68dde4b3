"""This module sums up held-out episodes: by harness, and by whether the model was trained under it."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice

from pydantic import Field

from lorimer.core.records import Record
from lorimer.core.records.tasks import HarnessBuild
from lorimer.evaluation.batch_scores import EpisodeScore
from lorimer.evaluation.intervals import estimate_pass_rate
from lorimer.evaluation.rewards import average_parts, estimate_mean_reward
from lorimer.harness.whitebox.space import parse_levels

SEEN = "seen"
UNSEEN = "unseen"
_MAX_PART_METRICS = 100


class HarnessScore(Record):
    """A harness score sums up one checkpoint's episodes under one harness. It is a row of `summary.json`."""

    checkpoint: str
    harness: str
    seen: bool
    episodes: int
    passed: int
    version: str
    profile: str | None
    reward: float | None = None
    """The mean reward. A model card of the first release has none."""
    parts: dict[str, float] = Field(default_factory=dict)
    """The mean of each part of the reward."""


def score_by_harness(
    checkpoint: str,
    episodes: Sequence[EpisodeScore],
    seen: Collection[str],
    builds: Mapping[str, HarnessBuild],
) -> list[HarnessScore]:
    """Sum up the episodes under each harness. Seen harnesses come first."""
    by_harness: dict[str, list[EpisodeScore]] = defaultdict(list)
    for episode in episodes:
        by_harness[episode.harness].append(episode)

    harnesses = sorted(by_harness, key=lambda harness: (harness not in seen, harness))
    return [
        HarnessScore(
            checkpoint=checkpoint,
            harness=harness,
            seen=harness in seen,
            episodes=len(by_harness[harness]),
            passed=sum(episode.passed for episode in by_harness[harness]),
            version=builds[harness].version,
            profile=builds[harness].profile,
            reward=statistics.fmean(episode.reward for episode in by_harness[harness]),
            parts=average_parts(by_harness[harness]),
        )
        for harness in harnesses
    ]


def split_seen_and_unseen(
    episodes: Sequence[EpisodeScore], seen: Collection[str]
) -> dict[str, list[EpisodeScore]]:
    """Split episodes into those under seen and under unseen harnesses. An empty side is left out."""
    sides = {
        SEEN: [episode for episode in episodes if episode.harness in seen],
        UNSEEN: [episode for episode in episodes if episode.harness not in seen],
    }
    return {side: members for side, members in sides.items() if members}


def group_harnesses(harnesses: Iterable[str], seen: Collection[str]) -> dict[str, list[str]]:
    """Group harnesses under the titles that results are shown by.

    The seen white-box harnesses come first, then the unseen ones, then each black box by itself.
    """
    groups: dict[str, list[str]] = {f"{SEEN} harnesses": [], f"{UNSEEN} harnesses": []}
    for harness in sorted(harnesses):
        side = SEEN if harness in seen else UNSEEN
        is_white_box = bool(parse_levels(harness))
        title = f"{side} harnesses" if is_white_box else f"{harness} ({side})"
        groups.setdefault(title, []).append(harness)
    return {title: members for title, members in groups.items() if members}


def headline_metrics(episodes: Sequence[EpisodeScore], seen: Collection[str]) -> dict[str, float]:
    """Return the overall, seen and unseen pass rates, for MLflow or an orchestrator's UI."""
    metrics = {"pass@1": estimate_pass_rate(episodes).value}
    for side, members in split_seen_and_unseen(episodes, seen).items():
        rate = estimate_pass_rate(members)
        metrics[side] = rate.value
        metrics[f"{side}_low"] = rate.low
        metrics[f"{side}_high"] = rate.high
    return metrics


def reward_metrics(episodes: Sequence[EpisodeScore], seen: Collection[str]) -> dict[str, float]:
    """Return the overall, seen and unseen mean rewards with their intervals, as `headline_metrics` does."""
    sides = {f"reward_{side}": members for side, members in split_seen_and_unseen(episodes, seen).items()}
    metrics = {}
    for name, members in {"reward": episodes, **sides}.items():
        mean = estimate_mean_reward(members)
        metrics[name] = mean.value
        metrics[f"{name}_low"] = mean.low
        metrics[f"{name}_high"] = mean.high
    return metrics


def part_metrics(episodes: Sequence[EpisodeScore]) -> dict[str, float]:
    """Return the mean of each of the first parts, for MLflow or an orchestrator's UI."""
    return dict(islice(average_parts(episodes).items(), _MAX_PART_METRICS))
