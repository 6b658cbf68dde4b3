"""Orders in which tasks and harnesses come round."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import count, cycle, islice
from typing import TypeVar

from lorimer.core.records import PoolTask
from lorimer.core.seeds import make_rng
from lorimer.harness.settings import AssignmentRule
from lorimer.harness.whitebox.space import count_differing_factors, parse_levels

# One group: its harness, and the standard deviation of its rewards.
Signal = tuple[str, float]

# How many groups' worth of belief a harness takes from those that share its levels.
_PRIOR_GROUPS = 2
# No harness's weight falls to nothing.
_LEAST_NEED = 0.01


@dataclass(frozen=True)
class HarnessSchedule:
    """`adaptive_share` of the anchors are drawn by need. The rest go round all harnesses in turn.

    One with a weight has that many turns in a lap. It keeps its tasks to itself, so its share is exact.
    """

    harnesses: Sequence[str]
    per_task: int
    assignment: AssignmentRule
    adaptive_share: float
    seed: int
    weights: Mapping[str, int] = field(default_factory=dict)

    @property
    def length(self) -> int:
        """The steps for which a task stays."""
        return (
            self.per_task
            if self.assignment == "same" and len(self.harnesses) > 1
            else min(self.per_task, len(self.harnesses))
        )

    def is_adaptive(self, draw: int) -> bool:
        return self._adaptive_before(draw + 1) > self._adaptive_before(draw)

    def draw_harnesses(self, draw: int, needs: Mapping[str, float] | None = None) -> list[str]:
        """The anchor, then its nearest others. Ties are drawn anew each time, so none is favoured."""
        rng = make_rng(self.seed, "locality", draw)
        everyone = [name for name in self.harnesses for _ in range(self.weights.get(name, 1))]
        if self.is_adaptive(draw):
            (anchor,) = rng.choices(everyone, [needs[name] for name in everyone] if needs else None)
        else:
            lap, place = divmod(draw - self._adaptive_before(draw), len(everyone))
            anchor = make_rng(self.seed, "anchors", lap).sample(everyone, len(everyone))[place]
        if self.assignment == "same" or anchor in self.weights:
            return [anchor] * self.length
        others = [
            name
            for name in rng.sample(everyone, len(everyone))
            if name != anchor and name not in self.weights
        ]
        if self.assignment == "nearest":
            others.sort(key=lambda name: count_differing_factors(anchor, name))
        return list(islice(cycle([anchor, *others]), self.length))

    def _adaptive_before(self, draw: int) -> int:
        return int(draw * Fraction(str(self.adaptive_share)))


def estimate_needs(
    harnesses: Sequence[str], steps: Sequence[Sequence[Signal]], half_life: float
) -> dict[str, float]:
    """How much each harness still teaches: the recent spread of rewards within its groups.

    Where every episode passes, or none does, there is no gradient. A harness is seldom played, so
    its own few groups are blended with those of all harnesses that share a level with it.
    """
    sums: dict[object, float] = defaultdict(float)
    weights: dict[object, float] = defaultdict(float)
    for age, signals in enumerate(reversed(steps)):
        for name, spread in signals:
            for key in (None, name, *parse_levels(name).items()):
                sums[key] += spread * 0.5 ** (age / half_life)
                weights[key] += 0.5 ** (age / half_life)

    def blended(key: object, prior: float) -> float:
        return (sums[key] + _PRIOR_GROUPS * prior) / (weights[key] + _PRIOR_GROUPS)

    overall = sums[None] / weights[None] if weights[None] else 0.0
    needs = {}
    for name in harnesses:
        by_level = [blended(level, overall) for level in parse_levels(name).items()]
        needs[name] = blended(name, statistics.fmean(by_level or [overall])) + _LEAST_NEED
    return needs


T = TypeVar("T")
H = TypeVar("H")


def cycle_shuffled(items: Sequence[T], *seed: object) -> Iterator[T]:
    """Every item once, in a random order, again and again: no item is a lap ahead of another."""
    for lap in count():
        yield from make_rng(*seed, lap).sample(items, len(items))


def cycle_pairs(tasks: Sequence[T], harnesses: Sequence[H]) -> Iterator[tuple[T, H]]:
    """Both go round in turn, and a task meets every harness before it meets one again."""
    period = math.lcm(len(tasks), len(harnesses))
    return ((tasks[at % len(tasks)], harnesses[(at + at // period) % len(harnesses)]) for at in count())


def cycle_tasks(tasks: Sequence[PoolTask], *seed: object) -> Iterator[PoolTask]:
    """Like `cycle_shuffled`, with each family spread evenly over the lap, so that every batch is a mix."""
    for lap in count():
        rng = make_rng(*seed, lap)
        families: dict[str | None, list[PoolTask]] = defaultdict(list)
        for task in rng.sample(tasks, len(tasks)):
            families[task.family].append(task)
        placed = [
            ((rank + rng.random()) / len(members), task)
            for members in families.values()
            for rank, task in enumerate(members)
        ]
        yield from (task for _, task in sorted(placed, key=lambda pair: pair[0]))
