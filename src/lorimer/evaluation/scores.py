"""Held-out episodes, summed up."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from lorimer.core.records import Build, Record
from lorimer.evaluation.intervals import pass_rate
from lorimer.evaluation.sheet import Played
from lorimer.harness.whitebox.space import levels_of

SEEN, UNSEEN = "seen", "unseen"


class Row(Record):
    checkpoint: str
    harness: str
    seen: bool
    episodes: int
    passed: int
    version: str
    profile: str | None


def rows(
    checkpoint: str, episodes: Sequence[Played], seen: Collection[str], builds: Mapping[str, Build]
) -> list[Row]:
    played = Counter(episode.harness for episode in episodes)
    passed = Counter(episode.harness for episode in episodes if episode.passed)
    return [
        Row(
            checkpoint=checkpoint,
            harness=name,
            seen=name in seen,
            episodes=played[name],
            passed=passed[name],
            **dict(builds[name]),
        )
        for name in sorted(played, key=lambda name: (name not in seen, name))
    ]


def sides(episodes: Sequence[Played], seen: Collection[str]) -> dict[str, list[Played]]:
    """Episodes under seen and under unseen harnesses. A side without any is left out."""
    both = {
        side: [episode for episode in episodes if (episode.harness in seen) == (side == SEEN)]
        for side in (SEEN, UNSEEN)
    }
    return {side: own for side, own in both.items() if own}


def panels(harnesses: Iterable[str], seen: Collection[str]) -> dict[str, list[str]]:
    """How results are shown: our seen harnesses, our unseen ones, then each black box by itself."""
    named: dict[str, list[str]] = {f"{SEEN} harnesses": [], f"{UNSEEN} harnesses": []}
    for name in sorted(harnesses):
        side = SEEN if name in seen else UNSEEN
        named.setdefault(f"{side} harnesses" if levels_of(name) else f"{name} ({side})", []).append(name)
    return {title: own for title, own in named.items() if own}


def headline(episodes: Sequence[Played], seen: Collection[str]) -> dict[str, float]:
    """Pass rates over all and by side, for a tracker or a pipeline's UI."""
    rates = {"pass@1": pass_rate(episodes).value}
    for side, own in sides(episodes, seen).items():
        rate = pass_rate(own)
        rates |= {side: rate.value, f"{side}_low": rate.low, f"{side}_high": rate.high}
    return rates
