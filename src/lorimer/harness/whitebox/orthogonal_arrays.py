"""Searching for rows in which each level of a column, and each pair of levels, is as common as any other.

With level-balanced columns, the pairs are as even as they can be when the sum, over all pairs of rows,
of the square of their agreements is least (Xu, Technometrics 44, 2002). A tabu search lowers that sum
by swapping two entries of a column, which keeps the column balanced. It computes in whole numbers, so
every machine finds the same rows.
"""

import math
import random
from collections.abc import Collection, Sequence
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray

from lorimer.core.seeds import make_rng

Row = tuple[int, ...]
_Matrix = NDArray[np.int64]

_STARTS, _SWAPS = 12, 250
_MOST_MOVABLE = 64
_NEVER = 2**60


def may_be_orthogonal(widths: Sequence[int], size: int) -> bool:
    """The necessary conditions for strength 2: every pair of levels fits evenly, and Rao's bound."""
    varied = [width for width in widths if width > 1]
    period = math.lcm(*varied, *(one * other for one, other in combinations(varied, 2)))
    return size % period == 0 and size > sum(width - 1 for width in varied)


def balanced_rows(widths: Sequence[int], size: int, avoid: Collection[Row] = ()) -> list[Row]:
    """That many different rows, none of them in `avoid`. `widths` are the columns' numbers of levels."""
    free = math.prod(widths) - len(avoid)
    if 2 * size <= free:
        return sorted(_Search(widths, size, sorted(avoid), avoided_count=False).best())
    # The rest of a full factorial is balanced exactly when the rows that are left out are.
    left_out = {*avoid, *_Search(widths, free - size, sorted(avoid), avoided_count=True).best()}
    return [row for row in product(*map(range, widths)) if row not in left_out]


class _Search:
    """`avoided_count` makes the avoided rows part of the set that is being balanced."""

    def __init__(self, widths: Sequence[int], size: int, avoid: Sequence[Row], avoided_count: bool) -> None:
        self._widths, self._size = widths, size
        self._avoid = np.array(avoid, np.int64).reshape(-1, len(widths))
        self._counted = size + len(avoid) * avoided_count
        self._repeat_cost = 2 * len(widths)
        self._rng = make_rng("array", *widths, size)

    def best(self) -> list[Row]:
        best: list[Row] = []
        least = (_NEVER, _NEVER)
        for attempt in range(_STARTS if self._size else 0):
            rows = self._without_repeats(self._descend(self._start(is_linear=attempt % 2 == 0)))
            if (flaws := self._flaws(self._stacked(rows))) < least:
                best, least = rows, flaws
            if least == (0, 0):
                break
        return best

    def _start(self, is_linear: bool) -> _Matrix:
        linear = _linear_columns(self._widths, self._size, self._rng) if is_linear else None
        columns = linear or [self._even_column(at) for at in range(len(self._widths))]
        return self._stacked(list(zip(*columns, strict=True)))

    def _even_column(self, at: int) -> list[int]:
        width, column = self._widths[at], []
        uses = np.bincount(self._avoid[: self._counted - self._size, at], minlength=width).tolist()
        order = self._rng.sample(range(width), width)
        for _ in range(self._size):
            column.append(level := min(order, key=uses.__getitem__))
            uses[level] += 1
        return self._rng.sample(column, self._size)

    def _descend(self, rows: _Matrix) -> _Matrix:
        best, cost = rows.copy(), self._cost(rows)
        least, frozen_until = cost, np.zeros((self._size, len(self._widths)), np.int64)
        for swap in range(_SWAPS):
            if least == 0:
                break
            movable = np.array(self._rng.sample(range(self._size), min(self._size, _MOST_MOVABLE)))
            changes = self._changes(rows, movable)
            is_frozen = (frozen_until[movable] > swap).T
            changes[(is_frozen[:, :, None] | is_frozen[:, None, :]) & (cost + changes >= least)] = _NEVER
            column, one, other = np.unravel_index(changes.argmin(), changes.shape)
            if changes[column, one, other] < _NEVER:
                pair = movable[[one, other]]
                rows[pair, column] = rows[pair[::-1], column]
                frozen_until[pair, column] = swap + self._rng.randint(2, 6)
                cost += int(changes[column, one, other])
            if cost < least:
                best, least = rows.copy(), cost
        return best

    def _changes(self, rows: _Matrix, movable: _Matrix) -> _Matrix:
        """By column and pair of movable rows: what swapping their entries would do to the cost."""
        same = rows[movable].T[:, :, None] == rows.T[:, None, :]
        elsewhere = same.sum(0) - same
        # What it costs two rows to agree in a column too.
        price = elsewhere * (np.arange(len(rows)) < self._counted)
        price += self._repeat_cost * (elsewhere == len(self._widths) - 1)
        price[:, np.arange(len(movable)), movable] = 0
        by_level = price @ (rows.T[:, :, None] == np.arange(max(self._widths))).astype(np.int64)
        taking = np.take_along_axis(by_level, rows[movable].T[:, None, :], axis=2)
        gain = taking - np.diagonal(taking, axis1=1, axis2=2)[:, :, None] - price[:, :, movable]
        return np.where(same[:, :, movable], _NEVER, gain + gain.transpose(0, 2, 1))

    def _cost(self, rows: _Matrix) -> int:
        _, copies = np.unique(rows, axis=0, return_counts=True)
        return self._flaws(rows)[1] + self._repeat_cost * int((copies * (copies - 1) // 2).sum())

    def _flaws(self, rows: _Matrix) -> tuple[int, int]:
        """How far the levels, and the pairs of levels, are from the most even that the size allows."""
        columns = list(zip(rows[: self._counted].T, self._widths, strict=True))
        pairs = [(one * wide + other, tall * wide) for (one, tall), (other, wide) in combinations(columns, 2)]
        return sum(_crowding(*column) for column in columns), sum(_crowding(*pair) for pair in pairs)

    def _without_repeats(self, rows: _Matrix) -> list[Row]:
        """Where the avoided rows leave no balanced set, any free row takes the place of a repeat."""
        avoid = set(map(tuple, self._avoid.tolist()))
        kept = list(dict.fromkeys(row for row in map(tuple, rows.tolist()) if row not in avoid))
        while len(kept) < self._size:
            drawn = [tuple(map(self._rng.randrange, self._widths)) for _ in range(_MOST_MOVABLE)]
            if free := [row for row in drawn if row not in avoid and row not in kept]:
                kept.append(min(free, key=lambda row: self._flaws(self._stacked([*kept, row]))))
        return kept

    def _stacked(self, rows: Sequence[Row]) -> _Matrix:
        return np.vstack([np.array(rows, np.int64), self._avoid])


def _crowding(values: _Matrix, kinds: int) -> int:
    """The pairs of equal values beyond the fewest possible."""
    counts = np.bincount(values, minlength=kinds)
    each, spare = divmod(len(values), kinds)
    return int((counts * (counts - 1) // 2).sum()) - kinds * each * (each - 1) // 2 - spare * each


def _linear_columns(widths: Sequence[int], size: int, rng: random.Random) -> list[list[int]] | None:
    """Rao and Hamming's array, for p ** n rows of p levels. A search seldom finds the fuller ones."""
    prime = max(widths)
    if prime < 2 or set(widths) - {1, prime} or any(prime % one == 0 for one in range(2, prime)):
        return None
    points = np.array(list(product(range(prime), repeat=max(round(math.log(size, prime)), 1))))
    lines = [point for point in points if next(filter(None, point), 0) == 1]
    if len(points) != size or len(lines) < sum(width > 1 for width in widths):
        return None
    rng.shuffle(lines)
    return [
        ((points @ lines.pop() + rng.randrange(prime)) % prime).tolist() if width > 1 else [0] * size
        for width in widths
    ]
