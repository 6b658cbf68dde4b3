"""This module sums up held-out episodes: by harness, and by whether the model was trained under it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from lorimer.core.records import HarnessBuild, Record
from lorimer.evaluation.batch_scores import EpisodeScore
from lorimer.evaluation.intervals import estimate_pass_rate
from lorimer.harness.whitebox.space import parse_levels

SEEN = "seen"
UNSEEN = "unseen"


class HarnessScore(Record):
    """A harness score counts one checkpoint's passes under one harness. It is a row of `summary.json`."""

    checkpoint: str
    harness: str
    seen: bool
    episodes: int
    passed: int
    version: str
    profile: str | None


def score_by_harness(
    checkpoint: str,
    episodes: Sequence[EpisodeScore],
    seen: Collection[str],
    builds: Mapping[str, HarnessBuild],
) -> list[HarnessScore]:
    """Count episodes and passes under each harness. Seen harnesses come first."""
    episode_counts = Counter(episode.harness for episode in episodes)
    pass_counts = Counter(episode.harness for episode in episodes if episode.passed)
    harnesses = sorted(episode_counts, key=lambda harness: (harness not in seen, harness))
    return [
        HarnessScore(
            checkpoint=checkpoint,
            harness=harness,
            seen=harness in seen,
            episodes=episode_counts[harness],
            passed=pass_counts[harness],
            version=builds[harness].version,
            profile=builds[harness].profile,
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
