"""This module selects white-box harnesses to train under, and others to hold out.

A set is balanced if each level of a factor occurs equally often. It is an orthogonal array if each pair of
levels of two factors does too. The effect of one factor can then be told apart from that of any other.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, product

from lorimer.core.errors import InputError
from lorimer.core.seeds import make_rng
from lorimer.harness.settings import Subset
from lorimer.harness.whitebox.orthogonal_arrays import Row, find_balanced_rows, may_be_orthogonal
from lorimer.harness.whitebox.space import (
    HELD_OUT_HARNESSES,
    TRAIN_HARNESSES,
    Factors,
    HarnessSpace,
    format_harness_name,
    parse_levels,
)

_MAX_SIZE = 1000
# A larger orthogonal array is not chosen by default, because each harness would be trained under too seldom.
_MAX_DEFAULT_SIZE = 48


@dataclass(frozen=True)
class Coverage:
    """Coverage says how evenly a set of harnesses uses the levels of the factors that vary."""

    orthogonal: bool
    level_uses: tuple[int, int]  # how often the rarest and the commonest level occur
    pair_uses: tuple[int, int]  # the same for pairs of levels
    pairs_covered: int  # how many pairs occur at all
    pairs: int


def measure_coverage(names: Sequence[str], factors: Factors) -> Coverage:
    varied = {factor: numbers for factor, numbers in factors.items() if len(numbers) > 1}
    level_tables = _count_combinations(names, varied, order=1)
    pair_tables = _count_combinations(names, varied, order=2)
    level_uses = [uses for table in level_tables for uses in table]
    pair_uses = [uses for table in pair_tables for uses in table]
    is_even = all(len(set(table)) == 1 for table in level_tables + pair_tables)
    return Coverage(
        orthogonal=bool(names) and is_even,
        level_uses=(min(level_uses, default=0), max(level_uses, default=0)),
        pair_uses=(min(pair_uses, default=0), max(pair_uses, default=0)),
        pairs_covered=sum(uses > 0 for uses in pair_uses),
        pairs=len(pair_uses),
    )


def _count_combinations(names: Sequence[str], factors: Factors, order: int) -> list[list[int]]:
    """Return a table for each set of `order` factors: how often each combination of their levels occurs."""
    tables = []
    for chosen in combinations(factors, order):
        uses: Counter[tuple[int, ...]] = Counter()
        for levels in map(parse_levels, names):
            uses[tuple(levels.get(factor, 0) for factor in chosen)] += 1
        all_combinations = product(*(factors[factor] for factor in chosen))
        tables.append([uses[combination] for combination in all_combinations])
    return tables


class HarnessSelector:
    """A selector picks harnesses from the levels of some factors.

    It keeps the held-out set the same for every size where it can, so that such runs can be compared.
    """

    def __init__(self, factors: Factors) -> None:
        self._factors = factors
        self._level_counts = [len(numbers) for numbers in factors.values()]
        self._harness_count = math.prod(self._level_counts)
        # The size of a balanced set is a multiple of this.
        self._size_step = math.lcm(*self._level_counts)
        self._has_paper_factors = dict(factors) == HarnessSpace().factors

    def select(
        self,
        size: int | None = None,
        subset: Subset = "balanced",
        seed: int = 0,
        held_out: Sequence[str] | None = None,
    ) -> tuple[list[str], list[str]]:
        """Return the training harnesses and the held-out ones. A `held_out` that is given stays as it is."""
        available = self._harness_count - len(self._to_rows(held_out or ()))
        if subset == "all":
            size = available
        elif not size:
            size = min(self.default_size, available)
        self._check_size(size, available, subset)

        reserved = self._select_default_held_out() if held_out is None else list(held_out)
        has_room_for_both = size + len(self._to_rows(reserved)) <= self._harness_count
        avoid = reserved if has_room_for_both else []
        if subset == "random":
            train = self._select_random(size, avoid, seed)
        else:
            train = self._select_balanced(size, avoid)
            if held_out is None and not self._is_even(train):
                # An even training set matters more than keeping the default held-out set.
                unconstrained = self._select_balanced(size, avoid=())
                if self._is_even(unconstrained):
                    train = unconstrained

        if held_out is None:
            return train, self.select_held_out(train)
        return train, reserved

    def select_held_out(self, train: Sequence[str]) -> list[str]:
        """Return the default held-out set, or another balanced one if `train` overlaps with that."""
        default = self._select_default_held_out()
        return default if set(default).isdisjoint(train) else self._search_outside(train)

    @property
    def default_size(self) -> int:
        """The size of the smallest orthogonal array, unless that is large or leaves too few to hold out."""
        step = self._size_step
        two_thirds = self._harness_count * 2 // 3 // step * step
        max_size = max(two_thirds, min(step, self._harness_count))
        orthogonal_size = self.list_orthogonal_sizes(1)[0]
        if orthogonal_size <= min(max_size, _MAX_DEFAULT_SIZE):
            return orthogonal_size
        paper_size = math.ceil(len(TRAIN_HARNESSES) / step) * step
        return min(paper_size, max_size)

    def list_orthogonal_sizes(self, how_many: int) -> list[int]:
        """Return the smallest sizes that meet the necessary conditions for an orthogonal array."""
        sizes = range(self._size_step, self._harness_count + 1, self._size_step)
        possible_sizes = (size for size in sizes if may_be_orthogonal(self._level_counts, size))
        return list(islice(possible_sizes, how_many))

    def _check_size(self, size: int, available: int, subset: Subset) -> None:
        if not 0 < size <= available:
            which = "in all" if available == self._harness_count else "that are not held out"
            raise InputError(f"there are only {available:,} harnesses {which}")
        if size > _MAX_SIZE:
            raise InputError(f"{size:,} harnesses are too many; the most is {_MAX_SIZE:,}")
        min_size = max(self._level_counts)
        if subset == "balanced" and size < min_size:
            raise InputError(
                f"a size of {size} is too small for balance: {min_size} would hold every level, and "
                f"an orthogonal array takes {self.list_orthogonal_sizes(1)[0]} at least. For fewer, name "
                "them in harness.train or take a random subset"
            )

    def _select_default_held_out(self) -> list[str]:
        if self._has_paper_factors:
            return list(HELD_OUT_HARNESSES)
        return self._search_outside(self._select_balanced(self.default_size, avoid=()))

    def _select_balanced(self, size: int, avoid: Sequence[str]) -> list[str]:
        is_paper_setup = self._has_paper_factors and size == len(TRAIN_HARNESSES)
        if is_paper_setup and set(avoid).isdisjoint(TRAIN_HARNESSES):
            return list(TRAIN_HARNESSES)
        return self._search(size, avoid)

    def _select_random(self, size: int, avoid: Sequence[str], seed: int) -> list[str]:
        rng = make_rng("subset", seed)
        avoided_rows = self._to_rows(avoid)
        rows: set[Row] = set()
        while len(rows) < size:
            row = tuple(map(rng.randrange, self._level_counts))
            if row not in avoided_rows:
                rows.add(row)
        return [self._to_name(row) for row in sorted(rows)]

    def _search_outside(self, train: Sequence[str]) -> list[str]:
        remaining = self._harness_count - len(self._to_rows(train))
        return self._search(min(self.default_size, remaining), train)

    def _search(self, size: int, avoid: Sequence[str]) -> list[str]:
        rows = find_balanced_rows(self._level_counts, size, self._to_rows(avoid))
        return [self._to_name(row) for row in rows]

    def _is_even(self, names: Sequence[str]) -> bool:
        """Return whether a set is orthogonal or, if its size rules that out, as balanced as it can be."""
        if may_be_orthogonal(self._level_counts, len(names)):
            return measure_coverage(names, self._factors).orthogonal
        level_tables = _count_combinations(names, self._factors, order=1)
        return all(max(table) - min(table) <= 1 for table in level_tables)

    def _to_name(self, row: Row) -> str:
        levels = {
            factor: numbers[index]
            for (factor, numbers), index in zip(self._factors.items(), row, strict=True)
        }
        return format_harness_name(levels)

    def _to_rows(self, names: Iterable[str]) -> set[Row]:
        """Return the rows of these harnesses, without black boxes and harnesses that use other levels."""
        rows = set()
        for levels in filter(None, map(parse_levels, names)):
            columns = [(levels.get(factor, 0), numbers) for factor, numbers in self._factors.items()]
            if all(level in numbers for level, numbers in columns):
                rows.add(tuple(numbers.index(level) for level, numbers in columns))
        return rows
