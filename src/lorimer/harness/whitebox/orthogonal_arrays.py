"""This module searches for an orthogonal array of strength 2, or for rows that come close to one.

A row is a harness, and a column is a factor. The goal is that each level of a column, and each pair of levels
of two columns, is as common as any other.

If the columns are balanced, the pairs are most even when the sum, over all pairs of rows, of the square of
their number of equal entries is least (Xu, Technometrics 44, 2002). A tabu search lowers that sum by swapping
two entries of a column, which keeps the column balanced. It computes in integers, so every machine finds the
same rows.
"""

import math
import random
from collections.abc import Collection, Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorimer.core.seeds import make_rng

# A row holds, for each column, the index of a level.
Row = tuple[int, ...]
_Matrix = NDArray[np.int64]

_MAX_STARTS = 12
_SWAPS_PER_START = 250
_MAX_CANDIDATE_ROWS = 64
_INFINITY = 2**60


class _Imbalance(NamedTuple):
    """This says how far some rows are from the most even that their number allows. Levels matter most."""

    levels: int
    pairs: int


def may_be_orthogonal(level_counts: Sequence[int], size: int) -> bool:
    """Return whether a size meets the necessary conditions: all pairs fit evenly, and Rao's bound holds."""
    varied = [count for count in level_counts if count > 1]
    pair_counts = [first * second for first, second in combinations(varied, 2)]
    fits_evenly = size % math.lcm(*varied, *pair_counts) == 0
    return fits_evenly and size > sum(count - 1 for count in varied)


def find_balanced_rows(level_counts: Sequence[int], size: int, avoid: Collection[Row] = ()) -> list[Row]:
    """Return `size` different rows that are as even as the search can make them, and are not in `avoid`."""
    available = math.prod(level_counts) - len(avoid)
    if 2 * size <= available:
        return sorted(_TabuSearch(level_counts, size, sorted(avoid), balances_avoided=False).run())

    # The rest of a full factorial is balanced exactly when the fewer rows that are left out are.
    search = _TabuSearch(level_counts, available - size, sorted(avoid), balances_avoided=True)
    left_out = {*avoid, *search.run()}
    return [row for row in product(*map(range, level_counts)) if row not in left_out]


class _TabuSearch:
    """This search looks for `size` rows that are even, and that repeat neither each other nor `avoid`.

    It works on a matrix of those rows followed by the avoided ones, which never change. With
    `balances_avoided`, the avoided rows are part of the set that must be even.
    """

    def __init__(
        self, level_counts: Sequence[int], size: int, avoid: Sequence[Row], balances_avoided: bool
    ) -> None:
        self._level_counts = level_counts
        self._size = size
        self._avoided = np.array(avoid, np.int64).reshape(-1, len(level_counts))
        self._balanced_row_count = size + len(avoid) if balances_avoided else size
        self._repeat_cost = 2 * len(level_counts)
        self._rng = make_rng("array", *level_counts, size)

    def run(self) -> list[Row]:
        """Search from several starts, and return the most even rows."""
        best_rows: list[Row] = []
        if self._size == 0:
            return best_rows
        best_imbalance = _Imbalance(_INFINITY, _INFINITY)
        for attempt in range(_MAX_STARTS):
            start = self._build_start(try_linear=attempt % 2 == 0)
            rows = self._replace_repeats(self._improve(start))
            imbalance = self._measure_imbalance(self._build_matrix(rows))
            if imbalance < best_imbalance:
                best_rows = rows
                best_imbalance = imbalance
            if best_imbalance == (0, 0):
                break
        return best_rows

    def _build_start(self, try_linear: bool) -> _Matrix:
        columns = _build_linear_columns(self._level_counts, self._size, self._rng) if try_linear else None
        if not columns:
            columns = [self._draw_balanced_column(column) for column in range(len(self._level_counts))]
        return self._build_matrix(list(zip(*columns, strict=True)))

    def _draw_balanced_column(self, column: int) -> list[int]:
        """Return a shuffled column that uses each level equally often, with any avoided rows that count."""
        level_count = self._level_counts[column]
        fixed_entries = self._avoided[: self._balanced_row_count - self._size, column]
        uses = np.bincount(fixed_entries, minlength=level_count).tolist()
        levels = self._rng.sample(range(level_count), level_count)  # This order breaks ties.
        entries = []
        for _ in range(self._size):
            rarest_level = min(levels, key=uses.__getitem__)
            entries.append(rarest_level)
            uses[rarest_level] += 1
        return self._rng.sample(entries, self._size)

    def _improve(self, matrix: _Matrix) -> _Matrix:
        """Make the best allowed swap again and again, and return the cheapest matrix that this reaches."""
        cost = self._compute_cost(matrix)
        best_cost = cost
        best_matrix = matrix.copy()
        tabu_until = np.zeros((self._size, len(self._level_counts)), np.int64)
        for step in range(_SWAPS_PER_START):
            if best_cost == 0:
                break
            candidates = np.array(self._rng.sample(range(self._size), min(self._size, _MAX_CANDIDATE_ROWS)))
            deltas = self._compute_swap_deltas(matrix, candidates)

            # An entry that has just been swapped is tabu, unless swapping it again gives a new best.
            is_tabu_entry = (tabu_until[candidates] > step).T
            is_tabu_swap = is_tabu_entry[:, :, None] | is_tabu_entry[:, None, :]
            deltas[is_tabu_swap & (cost + deltas >= best_cost)] = _INFINITY

            column, first, second = np.unravel_index(deltas.argmin(), deltas.shape)
            delta = int(deltas[column, first, second])
            if delta < _INFINITY:
                swapped_rows = candidates[[first, second]]
                matrix[swapped_rows, column] = matrix[swapped_rows[::-1], column]
                tabu_until[swapped_rows, column] = step + self._rng.randint(2, 6)
                cost += delta
            if cost < best_cost:
                best_cost = cost
                best_matrix = matrix.copy()
        return best_matrix

    def _compute_swap_deltas(self, matrix: _Matrix, candidates: _Matrix) -> _Matrix:
        """Return the change in cost for each swap, with the shape [columns, candidates, candidates]."""
        candidate_levels = matrix[candidates].T  # [columns, candidates]
        is_equal = candidate_levels[:, :, None] == matrix.T[:, None, :]  # [columns, candidates, rows]
        equal_elsewhere = is_equal.sum(0) - is_equal  # the other columns in which the two rows agree

        # This is what it costs for a candidate and a row to agree in this column as well.
        pair_costs = equal_elsewhere * (np.arange(len(matrix)) < self._balanced_row_count)
        pair_costs += self._repeat_cost * (equal_elsewhere == len(self._level_counts) - 1)
        pair_costs[:, np.arange(len(candidates)), candidates] = 0

        has_level = matrix.T[:, :, None] == np.arange(max(self._level_counts))  # [columns, rows, levels]
        level_costs = pair_costs @ has_level.astype(np.int64)  # [columns, candidates, levels]

        # Entry [column, i, j] is for candidate i taking the level of candidate j, which j then gives up.
        new_costs = np.take_along_axis(level_costs, candidate_levels[:, None, :], axis=2)
        current_costs = np.diagonal(new_costs, axis1=1, axis2=2)[:, :, None]
        half_deltas = new_costs - current_costs - pair_costs[:, :, candidates]
        deltas = half_deltas + half_deltas.transpose(0, 2, 1)
        return np.where(is_equal[:, :, candidates], _INFINITY, deltas)

    def _compute_cost(self, matrix: _Matrix) -> int:
        _, copies = np.unique(matrix, axis=0, return_counts=True)
        return self._measure_imbalance(matrix).pairs + self._repeat_cost * _count_equal_pairs(copies)

    def _measure_imbalance(self, matrix: _Matrix) -> _Imbalance:
        columns = list(zip(matrix[: self._balanced_row_count].T, self._level_counts, strict=True))
        level_excess = sum(_count_excess_pairs(entries, level_count) for entries, level_count in columns)
        pair_excess = 0
        for (first, first_count), (second, second_count) in combinations(columns, 2):
            pair_ids = first * second_count + second
            pair_excess += _count_excess_pairs(pair_ids, first_count * second_count)
        return _Imbalance(level_excess, pair_excess)

    def _replace_repeats(self, matrix: _Matrix) -> list[Row]:
        """Return the rows, with a free row in place of each repeat.

        Repeats remain where the avoided rows leave no balanced set.
        """
        avoided = set(map(tuple, self._avoided.tolist()))
        rows = list(dict.fromkeys(row for row in map(tuple, matrix.tolist()) if row not in avoided))
        while len(rows) < self._size:
            drawn = [tuple(map(self._rng.randrange, self._level_counts)) for _ in range(_MAX_CANDIDATE_ROWS)]
            free = [row for row in drawn if row not in avoided and row not in rows]
            if free:
                best = min(free, key=lambda row: self._measure_imbalance(self._build_matrix([*rows, row])))
                rows.append(best)
        return rows

    def _build_matrix(self, rows: Sequence[Row]) -> _Matrix:
        return np.vstack([np.array(rows, np.int64), self._avoided])


def _count_equal_pairs(counts: NDArray[np.intp]) -> int:
    """Return the number of pairs of equal items, given how often each item occurs."""
    return int((counts * (counts - 1) // 2).sum())


def _count_excess_pairs(values: _Matrix, value_count: int) -> int:
    """Return how many more pairs of equal values there are than if the values were spread evenly."""
    share, remainder = divmod(len(values), value_count)
    fewest_pairs = value_count * share * (share - 1) // 2 + remainder * share
    return _count_equal_pairs(np.bincount(values, minlength=value_count)) - fewest_pairs


def _build_linear_columns(
    level_counts: Sequence[int], size: int, rng: random.Random
) -> list[list[int]] | None:
    """Return the columns of a Rao-Hamming array, or None if there is none of this shape.

    Such an array has p ** n rows, and columns of p levels for a prime p. The rows are the points of a vector
    space, and each column is a linear function of them. A search seldom finds the arrays with many columns.
    """
    prime = max(level_counts)
    is_prime = prime >= 2 and all(prime % divisor for divisor in range(2, prime))
    if not is_prime or set(level_counts) - {1, prime}:
        return None

    dimension = max(round(math.log(size, prime)), 1)
    points = np.array(list(product(range(prime), repeat=dimension)))
    # A direction is a point whose first nonzero entry is 1, so no direction is a multiple of another.
    directions = [point for point in points if next(filter(None, point), 0) == 1]
    varied_columns = sum(count > 1 for count in level_counts)
    if len(points) != size or len(directions) < varied_columns:
        return None

    rng.shuffle(directions)
    columns = []
    for level_count in level_counts:
        if level_count == 1:
            columns.append([0] * size)
        else:
            entries = (points @ directions.pop() + rng.randrange(prime)) % prime
            columns.append(entries.tolist())
    return columns
