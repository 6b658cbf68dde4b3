"""Held-out episodes, summed up."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from lorimer.core.records import HarnessBuild, Record
from lorimer.evaluation.batch_scores import EpisodeScore
from lorimer.evaluation.intervals import estimate_pass_rate
from lorimer.harness.whitebox.space import parse_levels

SEEN, UNSEEN = "seen", "unseen"


class HarnessScore(Record):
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
    played = Counter(episode.harness for episode in episodes)
    passed = Counter(episode.harness for episode in episodes if episode.passed)
    return [
        HarnessScore(
            checkpoint=checkpoint,
            harness=name,
            seen=name in seen,
            episodes=played[name],
            passed=passed[name],
            **dict(builds[name]),
        )
        for name in sorted(played, key=lambda name: (name not in seen, name))
    ]


def split_seen_and_unseen(
    episodes: Sequence[EpisodeScore], seen: Collection[str]
) -> dict[str, list[EpisodeScore]]:
    """Episodes under seen and under unseen harnesses. A side without any is left out."""
    both = {
        side: [episode for episode in episodes if (episode.harness in seen) == (side == SEEN)]
        for side in (SEEN, UNSEEN)
    }
    return {side: own for side, own in both.items() if own}


def group_harnesses(harnesses: Iterable[str], seen: Collection[str]) -> dict[str, list[str]]:
    """How results are shown: our seen harnesses, our unseen ones, then each black box by itself."""
    named: dict[str, list[str]] = {f"{SEEN} harnesses": [], f"{UNSEEN} harnesses": []}
    for name in sorted(harnesses):
        side = SEEN if name in seen else UNSEEN
        named.setdefault(f"{side} harnesses" if parse_levels(name) else f"{name} ({side})", []).append(name)
    return {title: own for title, own in named.items() if own}


def headline_metrics(episodes: Sequence[EpisodeScore], seen: Collection[str]) -> dict[str, float]:
    """Pass rates over all and by side, for a tracker or a pipeline's UI."""
    rates = {"pass@1": estimate_pass_rate(episodes).value}
    for side, own in split_seen_and_unseen(episodes, seen).items():
        rate = estimate_pass_rate(own)
        rates |= {side: rate.value, f"{side}_low": rate.low, f"{side}_high": rate.high}
    return rates
