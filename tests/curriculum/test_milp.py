from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorimer.curriculum.actions import ACTIONS, Action
from lorimer.curriculum.milp import Candidate, Infeasible, solve


def best(pass_rate):
    (choice,) = solve([Candidate("seed", pass_rate, action) for action in ACTIONS], 1, {}).choices
    return choice


def test_the_papers_worked_example():
    choice = best(0.747)
    assert (choice.action, choice.direction) == ("increase", "in_depth")
    assert (round(choice.predicted_pass_rate, 3), round(choice.score, 4)) == (0.497, 0.9999)


@pytest.mark.parametrize(("pass_rate", "action"), [(1, "increase"), (0, "reduce")])
def test_the_best_score_at_the_ends(pass_rate, action):
    assert (best(pass_rate).action, round(best(pass_rate).score, 4)) == (action, 0.4578)


def test_the_two_diversify_actions_tie_and_an_unmeasured_seed_takes_one():
    depth, breadth = (Candidate("seed", 0.3, Action("diversify", way)) for way in ("in_depth", "in_breadth"))
    assert depth.score == breadth.score
    assert (best(None).action, best(None).score) == ("diversify", 1)


def test_breadth_moves_the_pass_rate_less():
    assert (best(0.6625).direction, best(0.6625).score) == ("in_breadth", pytest.approx(1))


def test_an_optional_skill_is_taken_only_to_meet_a_target():
    candidates = [Candidate(name, 0.5, Action("diversify", "in_depth"), optional=("git",)) for name in "abc"]
    solution = solve(candidates, 3, {"git": 2})
    assert sorted(choice.added_skills for choice in solution.choices) == [[], ["git"], ["git"]]
    assert solution.objective == pytest.approx(3 - 2e-6, abs=1e-9)


@given(
    seeds=st.lists(st.tuples(st.floats(0, 1), st.sets(st.sampled_from("xy"))), min_size=1, max_size=6),
    select=st.integers(0, 6),
    cover=st.dictionaries(st.sampled_from("xy"), st.integers(0, 3)),
)
def test_the_objective_equals_that_of_trying_everything(seeds, select, cover):
    options = [
        [Candidate(str(at), p, one, tuple(skills)) for one in ACTIONS] for at, (p, skills) in enumerate(seeds)
    ]
    tops = [max(own, key=lambda candidate: candidate.score) for own in options]
    picks = [
        [top for top, on in zip(tops, mask, strict=True) if on] for mask in product([0, 1], repeat=len(tops))
    ]
    totals = [
        sum(one.score for one in pick)
        for pick in picks
        if len(pick) == select
        and all(sum(name in one.required for one in pick) >= cover[name] for name in cover)
    ]
    candidates = [candidate for own in options for candidate in own]
    if totals:
        assert solve(candidates, select, cover).objective == pytest.approx(max(totals), abs=1e-6)
    else:
        with pytest.raises(Infeasible):
            solve(candidates, select, cover)
