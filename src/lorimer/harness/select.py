"""Choosing how many harnesses to train on."""

from collections import Counter
from dataclasses import astuple
from itertools import combinations, product

from lorimer.errors import InputError
from lorimer.harness.space import FACTORS, HELD_OUT_HARNESSES, TRAIN_HARNESSES, Harness


def select_harnesses(size: int) -> list[str]:
    """From 18 up, the paper's set comes first. Each other pick adds the levels and pairs least used."""
    everything = [Harness(*levels).name for levels in product(range(3), repeat=len(FACTORS))]
    others = [name for name in everything if name not in TRAIN_HARNESSES + HELD_OUT_HARNESSES]
    if size > len(TRAIN_HARNESSES) + len(others):
        raise InputError(f"only {len(TRAIN_HARNESSES) + len(others)} harnesses are not held out")
    chosen = list(TRAIN_HARNESSES) if size >= len(TRAIN_HARNESSES) else []
    candidates = [name for name in (*TRAIN_HARNESSES, *others) if name not in chosen]
    uses = Counter(trait for name in chosen for order in (1, 2) for trait in _traits(name, order))
    while len(chosen) < size:
        best = min(candidates, key=lambda name: [sum(uses[one] for one in _traits(name, n)) for n in (1, 2)])
        candidates.remove(best)
        chosen.append(best)
        uses.update(_traits(best, 1) + _traits(best, 2))
    return chosen


def _traits(name: str, order: int) -> list[tuple[tuple[int, int], ...]]:
    return list(combinations(enumerate(astuple(Harness.parse(name))), order))
