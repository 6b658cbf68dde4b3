from collections import Counter
from dataclasses import astuple
from itertools import combinations

import pytest

from lorimer.harness.select import select_harnesses
from lorimer.harness.space import HELD_OUT_HARNESSES, TRAIN_HARNESSES, Harness


def columns(names):
    return list(zip(*(astuple(Harness.parse(name)) for name in names), strict=True))


def test_the_training_set_is_an_orthogonal_array():
    for first, second in combinations(columns(TRAIN_HARNESSES), 2):
        assert list(Counter(zip(first, second, strict=True)).values()) == [2] * 9
    assert len({*TRAIN_HARNESSES, *HELD_OUT_HARNESSES}) == 36


@pytest.mark.parametrize("size", [3, 9, 18, 27, 225])
def test_a_selection_has_every_level_and_nothing_held_out(size):
    chosen = select_harnesses(size)
    assert len(set(chosen) - set(HELD_OUT_HARNESSES)) == size
    assert all(set(column) == {0, 1, 2} for column in columns(chosen))


def test_select_prints_the_papers_sets(lorimer):
    selection = lorimer("harness", "select", "--json").json()
    assert selection == {"train": list(TRAIN_HARNESSES), "held_out": list(HELD_OUT_HARNESSES)}
    assert lorimer("harness", "select", "--size", 226).code == 2
