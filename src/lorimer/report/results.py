"""The before-and-after comparison that the terminal and the report both show."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from lorimer.evaluation.intervals import Estimate, gain, pass_rate
from lorimer.evaluation.scores import sides
from lorimer.records import Batch, Episode


@dataclass(frozen=True)
class Score:
    passed: int
    episodes: int
    rate: Estimate

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "Score":
        return cls(sum(episode.passed for episode in episodes), len(episodes), pass_rate(episodes))


@dataclass(frozen=True)
class Results:
    """`gains` run from `start`, the last checkpoint before any RL, to the newest one."""

    scores: dict[str, dict[str, Score]]  # by checkpoint, then side
    start: str
    gains: dict[str, Estimate]

    @property
    def sides(self) -> list[str]:
        return list(next(iter(self.scores.values()), ()))


def compare(batches: Mapping[str, Batch], seen: Collection[str]) -> Results:
    split = {name: sides(batch.episodes, seen) for name, batch in batches.items()}
    scores = {name: {side: Score.of(own) for side, own in both.items()} for name, both in split.items()}
    start = "warm-start" if "warm-start" in split else "base"
    last = next(reversed(split), start)
    if last == start:
        return Results(scores, start, {})
    shared = [side for side in split[start] if side in split[last]]
    return Results(scores, start, {side: gain(split[start][side], split[last][side]) for side in shared})


def percent(rate: Estimate) -> str:
    return f"{rate.value:.0%} ({rate.low * 100:.0f} to {rate.high * 100:.0f})"


def points(change: Estimate) -> str:
    value, low, high = (round(share * 100) for share in (change.value, change.low, change.high))
    return f"{value:+} points ({low:+} to {high:+})"
