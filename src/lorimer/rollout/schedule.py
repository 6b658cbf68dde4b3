"""This module decides the order in which tasks come up, and which harnesses each task runs under.

Every choice is a function of a seed and a counter, so a resumed run and every worker make the same ones.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import count, cycle, islice
from typing import TypeVar

from lorimer.core.records.tasks import PoolTask
from lorimer.core.seeds import make_rng
from lorimer.harness.settings import AssignmentRule
from lorimer.harness.whitebox.space import count_differing_factors, parse_levels

T = TypeVar("T")
H = TypeVar("H")
# This describes one group: its harness, and the standard deviation of its rewards.
GroupSpread = tuple[str, float]

# A harness's prior, which comes from the harnesses that share its levels, weighs as much as this many groups.
_PRIOR_GROUPS = 2
# This is added to each need, so that every harness can still be drawn.
_MIN_NEED = 0.01


def cycle_shuffled(items: Sequence[T], *seed: object) -> Iterator[T]:
    """Yield every item once in a random order, again and again, so that none gets a whole lap ahead."""
    for lap in count():
        yield from make_rng(*seed, lap).sample(items, len(items))


def cycle_tasks(tasks: Sequence[PoolTask], *seed: object) -> Iterator[PoolTask]:
    """Cycle like `cycle_shuffled`, but spread each family evenly over a lap, so that every batch is a mix."""
    for lap in count():
        rng = make_rng(*seed, lap)
        families: dict[str | None, list[PoolTask]] = defaultdict(list)
        for task in rng.sample(tasks, len(tasks)):
            families[task.family].append(task)

        # Each of a family's n tasks gets a random position within its own n-th of the lap.
        positioned = []
        for members in families.values():
            for index, task in enumerate(members):
                positioned.append(((index + rng.random()) / len(members), task))
        for _, task in sorted(positioned, key=lambda pair: pair[0]):
            yield task


def cycle_pairs(tasks: Sequence[T], harnesses: Sequence[H]) -> Iterator[tuple[T, H]]:
    """Cycle through both lists at once, so that a task meets every harness before it meets one again."""
    period = math.lcm(len(tasks), len(harnesses))
    for index in count():
        shift = index // period  # Without this, the same pairs would repeat after each period.
        yield tasks[index % len(tasks)], harnesses[(index + shift) % len(harnesses)]


@dataclass(frozen=True)
class HarnessSchedule:
    """A HarnessSchedule gives a task one harness for each of several successive steps.

    Each task gets a numbered draw, which starts by choosing an anchor harness. The share `adaptive_share` of
    the anchors is drawn by need. The other anchors cycle through all the harnesses.

    A harness that is listed in `weights` comes up that many times in each cycle. It shares its tasks with no
    other harness, so that its share of the episodes is exact.
    """

    harnesses: Sequence[str]
    per_task: int
    assignment: AssignmentRule
    adaptive_share: float
    seed: int
    weights: Mapping[str, int] = field(default_factory=dict)

    @property
    def length(self) -> int:
        """The number of successive steps in which a task stays in the batch."""
        if self.assignment == "same" and len(self.harnesses) > 1:
            return self.per_task
        return min(self.per_task, len(self.harnesses))

    def is_adaptive(self, draw: int) -> bool:
        """Say whether this draw's anchor is chosen by need."""
        return self._count_adaptive_before(draw + 1) > self._count_adaptive_before(draw)

    def draw_harnesses(self, draw: int, needs: Mapping[str, float] | None = None) -> list[str]:
        """Return a task's harness for each of its steps: the anchor, and then others by the assignment rule.

        Ties between equally near harnesses are broken anew in each draw, so that none is favoured.
        """
        rng = make_rng(self.seed, "locality", draw)
        candidates = [name for name in self.harnesses for _ in range(self.weights.get(name, 1))]

        if self.is_adaptive(draw):
            candidate_needs = [needs[name] for name in candidates] if needs else None
            (anchor,) = rng.choices(candidates, candidate_needs)
        else:
            lap, position = divmod(draw - self._count_adaptive_before(draw), len(candidates))
            anchor = make_rng(self.seed, "anchors", lap).sample(candidates, len(candidates))[position]
        if self.assignment == "same" or anchor in self.weights:
            return [anchor] * self.length

        shuffled = rng.sample(candidates, len(candidates))
        others = [name for name in shuffled if name != anchor and name not in self.weights]
        if self.assignment == "nearest":
            others.sort(key=lambda name: count_differing_factors(anchor, name))
        return list(islice(cycle([anchor, *others]), self.length))

    def _count_adaptive_before(self, draw: int) -> int:
        return int(draw * Fraction(str(self.adaptive_share)))


def estimate_needs(
    harnesses: Sequence[str], steps: Sequence[Sequence[GroupSpread]], half_life: float
) -> dict[str, float]:
    """Estimate how much each harness can still teach, as the recent spread of rewards within its groups.

    A group in which every episode passes, or none does, gives no gradient. One harness has few groups, so
    they are blended with the groups of all the harnesses that share a level with it.
    """
    # The keys are None for all groups, a harness's name, and a pair of a factor and its level.
    sums: dict[object, float] = defaultdict(float)
    weights: dict[object, float] = defaultdict(float)
    for age, groups in enumerate(reversed(steps)):
        decay = 0.5 ** (age / half_life)
        for name, spread in groups:
            for key in (None, name, *parse_levels(name).items()):
                sums[key] += spread * decay
                weights[key] += decay

    def blend_with_prior(key: object, prior: float) -> float:
        return (sums[key] + _PRIOR_GROUPS * prior) / (weights[key] + _PRIOR_GROUPS)

    overall_spread = sums[None] / weights[None] if weights[None] else 0.0
    needs = {}
    for name in harnesses:
        level_spreads = [blend_with_prior(level, overall_spread) for level in parse_levels(name).items()]
        prior = statistics.fmean(level_spreads or [overall_spread])
        needs[name] = blend_with_prior(name, prior) + _MIN_NEED
    return needs
