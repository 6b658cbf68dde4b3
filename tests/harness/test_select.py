from collections import Counter
from itertools import combinations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorimer.harness.whitebox.orthogonal_arrays import find_balanced_rows
from lorimer.harness.whitebox.selection import HarnessSelector, measure_coverage
from lorimer.harness.whitebox.space import HELD_OUT_HARNESSES, TRAIN_HARNESSES, HarnessSpace, parse_levels

PAPERS = HarnessSpace().factors


def rows_of(names, factors):
    return [tuple(parse_levels(name).get(factor, 0) for factor in factors) for name in names]


def counts(rows, widths, order):
    """For each set of that many columns, how often each combination of levels occurs."""
    for chosen in combinations(range(len(widths)), order):
        uses = Counter(tuple(row[at] for at in chosen) for row in rows)
        yield [uses[cell] for cell in product(*(range(widths[at]) for at in chosen))]


def unevenness(rows, widths, order):
    return max(max(table) - min(table) for table in counts(rows, widths, order))


def test_select_prints_the_papers_sets_and_what_they_cover(lorimer):
    selection = lorimer("harness", "select", "--json").json()
    assert (selection["train"], selection["held_out"]) == (list(TRAIN_HARNESSES), list(HELD_OUT_HARNESSES))
    assert unevenness(rows_of(TRAIN_HARNESSES, PAPERS), [3] * 5, 2) == 0
    assert selection["coverage"]["train"] == {
        "orthogonal": True,
        "level_uses": [6, 6],
        "pair_uses": [2, 2],
        "pairs_covered": 90,
        "pairs": 90,
    }
    printed = lorimer("harness", "select", "--size", 6).out
    assert "60 of the 90 pairs" in printed and "could make one are 18, 27, 36" in printed


@pytest.mark.parametrize("size", range(18, 226, 9))
def test_every_size_that_has_an_orthogonal_array_gets_one(size):
    train, held_out = HarnessSelector(PAPERS).select(size)
    assert len({*train, *held_out}) == size + 18
    assert (
        unevenness(rows_of(train, PAPERS), [3] * 5, 2)
        == unevenness(rows_of(held_out, PAPERS), [3] * 5, 1)
        == 0
    )
    assert size > 207 or held_out == list(HELD_OUT_HARNESSES)


@pytest.mark.parametrize(
    ("widths", "size"),
    [
        ([3] * 4, 9),
        ([2] + [3] * 7, 18),
        ([6] + [3] * 6, 18),
        ([3] * 13, 27),
        ([2] * 11, 12),
        ([4] + [2] * 4, 8),
        ([4] * 5, 16),
        ([5] * 6, 25),
        ([4] + [3] * 4, 36),
        ([5] + [3] * 4, 45),
        ([3] * 5 + [2] * 2, 36),
    ],
    ids=str,
)
def test_the_search_finds_the_textbook_arrays(widths, size):
    rows = find_balanced_rows(widths, size)
    assert len(set(rows)) == size and unevenness(rows, widths, 2) == 0


@pytest.mark.parametrize(
    ("widths", "size"), [([2, 2, 3], 6), ([2, 2, 2, 2], 6), ([3, 3, 2], 4), ([3, 3, 2], 6)]
)
def test_without_an_array_no_subset_is_better_balanced(widths, size):
    def flaws(rows):
        return [sum(uses**2 for table in counts(rows, widths, order) for uses in table) for order in (1, 2)]

    best = min(map(flaws, combinations(product(*map(range, widths)), size)))
    assert flaws(find_balanced_rows(widths, size)) == best


@given(st.lists(st.integers(2, 4), min_size=3, max_size=6), st.integers(0, 20))
def test_any_selection_is_balanced_and_apart_from_a_balanced_held_out_set(widths, extra):
    factors = {factor: list(range(width)) for factor, width in zip("STOCWL", widths, strict=False)}
    total = len(list(product(*factors.values())))
    size = min(max(widths) + extra, total // 2)
    train, held_out = HarnessSelector(factors).select(size)
    assert len(set(train)) == size and held_out and set(train).isdisjoint(held_out)
    for names in (train, held_out):
        rows = rows_of(names, factors)
        assert unevenness(rows, widths, 1) <= 1
        assert measure_coverage(names, factors).orthogonal == (unevenness(rows, widths, 2) == 0)


@given(st.integers(1, 225), st.integers(0, 99))
def test_a_random_subset_follows_its_seed_and_leaves_the_held_out_set_alone(size, seed):
    train, held_out = HarnessSelector(PAPERS).select(size, "random", seed)
    assert len(set(train) - set(HELD_OUT_HARNESSES)) == size and held_out == list(HELD_OUT_HARNESSES)
    assert train == HarnessSelector(PAPERS).select(size, "random", seed)[0]
    assert size > 200 or size < 3 or train != HarnessSelector(PAPERS).select(size, "random", seed + 1)[0]


def test_narrowed_factors_take_only_the_levels_named(lorimer):
    selection = lorimer("harness", "select", "--levels", "c1", "W0", "W2", "--json").json()
    assert {name[6:] for name in selection["train"] + selection["held_out"]} == {"C1W0", "C1W2"}
    assert selection["coverage"]["train"]["orthogonal"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("select --size 2", "3 would hold every level, and an orthogonal array takes 18"),
        ("select --size 244", "only 243"),
        ("select --levels C3", "C0 C1 C2"),
        ("show S0T3O0C0W0", "unknown level T3 in S0T3O0C0W0; the levels are S0 S1 S2, T0 T1 T2"),
        ("show S0T0", "claude-code, codex, gemini-cli"),
    ],
)
def test_a_mistake_says_what_would_do(lorimer, words, cause):
    result = lorimer("harness", *words.split())
    assert (result.code, result.out) == (2, "") and cause in result.err
