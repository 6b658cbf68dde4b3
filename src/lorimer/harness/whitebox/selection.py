"""Choosing harnesses to train on, and others to hold out."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, count, islice, product

from lorimer.core.errors import InputError
from lorimer.core.seeds import make_rng
from lorimer.harness.settings import Subset
from lorimer.harness.whitebox.orthogonal_arrays import Row, balanced_rows, may_be_orthogonal
from lorimer.harness.whitebox.space import (
    HELD_OUT_HARNESSES,
    TRAIN_HARNESSES,
    Factors,
    HarnessSpace,
    format_harness_name,
    parse_levels,
)

_MOST = 1000
# An orthogonal array beyond this is not worth its size by default: a harness would seldom come round.
_LARGEST_USUAL = 48


@dataclass(frozen=True)
class Coverage:
    """Uses are the fewest and the most, among the factors that vary."""

    orthogonal: bool
    level_uses: tuple[int, int]
    pair_uses: tuple[int, int]
    pairs_covered: int
    pairs: int


def measure_coverage(names: Sequence[str], factors: Factors) -> Coverage:
    varied = {factor: own for factor, own in factors.items() if len(own) > 1}

    def tables(order: int) -> list[list[int]]:
        made = []
        for chosen in combinations(varied, order):
            uses = Counter(tuple(parse_levels(name).get(one, 0) for one in chosen) for name in names)
            made.append([uses[cell] for cell in product(*(varied[one] for one in chosen))])
        return made

    levels, pairs = ([uses for table in tables(order) for uses in table] for order in (1, 2))
    return Coverage(
        orthogonal=bool(names) and all(len(set(table)) == 1 for table in tables(1) + tables(2)),
        level_uses=(min(levels, default=0), max(levels, default=0)),
        pair_uses=(min(pairs, default=0), max(pairs, default=0)),
        pairs_covered=sum(map(bool, pairs)),
        pairs=len(pairs),
    )


class HarnessSelector:
    """The held-out set stays the same from size to size where it can, so that such runs compare."""

    def __init__(self, factors: Factors) -> None:
        self._factors = factors
        self._widths = [len(own) for own in factors.values()]
        self._total = math.prod(self._widths)
        self._period = math.lcm(*self._widths)
        self._is_papers = dict(factors) == HarnessSpace().factors

    def select(
        self,
        size: int | None = None,
        subset: Subset = "balanced",
        seed: int = 0,
        held_out: Sequence[str] | None = None,
    ) -> tuple[list[str], list[str]]:
        """A `held_out` that is given stays as it is."""
        room = self._total - len(self._rows(held_out or ()))
        size = room if subset == "all" else size or min(self.usual_size, room)
        self._check(size, room, subset)
        reserved = self._usual_held_out() if held_out is None else list(held_out)
        fits = size + len(self._rows(reserved)) <= self._total
        if subset == "random":
            train = self._random(size, reserved if fits else (), seed)
        else:
            train = self._balanced(size, reserved if fits else ())
            if held_out is None and not self._is_even(train):
                unbound = self._balanced(size, ())
                train = unbound if self._is_even(unbound) else train
        return train, self.held_out_beside(train) if held_out is None else reserved

    def held_out_beside(self, train: Sequence[str]) -> list[str]:
        usual = self._usual_held_out()
        return usual if set(usual).isdisjoint(train) else self._others(train)

    @property
    def usual_size(self) -> int:
        """The smallest orthogonal array, unless that is large or leaves too few to hold out."""
        most = max(self._total * 2 // 3 // self._period * self._period, min(self._period, self._total))
        orthogonal = self.list_orthogonal_sizes(1)[0]
        if orthogonal <= min(most, _LARGEST_USUAL):
            return orthogonal
        return min(math.ceil(len(TRAIN_HARNESSES) / self._period) * self._period, most)

    def list_orthogonal_sizes(self, how_many: int) -> list[int]:
        """The smallest that the necessary conditions allow."""
        sizes = range(self._period, self._total + 1, self._period)
        return list(islice((size for size in sizes if may_be_orthogonal(self._widths, size)), how_many))

    def _check(self, size: int, room: int, subset: Subset) -> None:
        if not 0 < size <= room:
            which = "in all" if room == self._total else "that are not held out"
            raise InputError(f"there are only {room:,} harnesses {which}")
        if size > _MOST:
            raise InputError(f"{size:,} harnesses are too many; the most is {_MOST:,}")
        if subset == "balanced" and size < max(self._widths):
            raise InputError(
                f"a size of {size} is too small for balance: {max(self._widths)} would hold every level, and "
                f"an orthogonal array takes {self.list_orthogonal_sizes(1)[0]} at least. For fewer, name "
                "them in harness.train or take a random subset"
            )

    def _usual_held_out(self) -> list[str]:
        if self._is_papers:
            return list(HELD_OUT_HARNESSES)
        return self._others(self._balanced(self.usual_size, ()))

    def _others(self, train: Sequence[str]) -> list[str]:
        return self._searched(min(self.usual_size, self._total - len(self._rows(train))), train)

    def _balanced(self, size: int, avoid: Sequence[str]) -> list[str]:
        if self._is_papers and size == len(TRAIN_HARNESSES) and set(avoid).isdisjoint(TRAIN_HARNESSES):
            return list(TRAIN_HARNESSES)
        return self._searched(size, avoid)

    def _searched(self, size: int, avoid: Sequence[str]) -> list[str]:
        return [self._name(row) for row in balanced_rows(self._widths, size, self._rows(avoid))]

    def _random(self, size: int, avoid: Sequence[str], seed: int) -> list[str]:
        rng, taken = make_rng("subset", seed), self._rows(avoid)
        drawn = (tuple(map(rng.randrange, self._widths)) for _ in count())
        chosen: set[Row] = set()
        while len(chosen) < size:
            chosen |= {next(drawn)} - taken
        return [self._name(row) for row in sorted(chosen)]

    def _is_even(self, names: Sequence[str]) -> bool:
        """Orthogonal where the size allows that, and else with each level as common as it can be."""
        if may_be_orthogonal(self._widths, len(names)):
            return measure_coverage(names, self._factors).orthogonal
        spans = (measure_coverage(names, {factor: own}).level_uses for factor, own in self._factors.items())
        return all(most - fewest <= 1 for fewest, most in spans)

    def _name(self, row: Row) -> str:
        return format_harness_name(
            {factor: own[at] for (factor, own), at in zip(self._factors.items(), row, strict=True)}
        )

    def _rows(self, names: Iterable[str]) -> set[Row]:
        """Of those that these factors can make."""
        every = (
            {factor: levels.get(factor, 0) for factor in self._factors}
            for levels in filter(None, map(parse_levels, names))
        )
        return {
            tuple(self._factors[factor].index(at) for factor, at in levels.items())
            for levels in every
            if all(at in self._factors[factor] for factor, at in levels.items())
        }
