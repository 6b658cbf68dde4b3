"""Orders in which tasks and harnesses come round."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import TypeVar

from lorimer.core.records import PoolTask
from lorimer.core.seeds import rng_for

T = TypeVar("T")
H = TypeVar("H")


def laps(items: Sequence[T], *seed: object) -> Iterator[T]:
    """Every item once, in a random order, again and again: no item is a lap ahead of another."""
    for lap in count():
        yield from rng_for(*seed, lap).sample(items, len(items))


def crossed(tasks: Sequence[T], harnesses: Sequence[H]) -> Iterator[tuple[T, H]]:
    """Both go round in turn, and a task meets every harness before it meets one again."""
    period = math.lcm(len(tasks), len(harnesses))
    return ((tasks[at % len(tasks)], harnesses[(at + at // period) % len(harnesses)]) for at in count())


def task_laps(tasks: Sequence[PoolTask], *seed: object) -> Iterator[PoolTask]:
    """Like `laps`, with each family spread evenly over the lap, so that every batch is a mix."""
    for lap in count():
        rng = rng_for(*seed, lap)
        families: dict[str | None, list[PoolTask]] = defaultdict(list)
        for task in rng.sample(tasks, len(tasks)):
            families[task.family].append(task)
        placed = [
            ((rank + rng.random()) / len(members), task)
            for members in families.values()
            for rank, task in enumerate(members)
        ]
        yield from (task for _, task in sorted(placed, key=lambda pair: pair[0]))
