import random
from collections import Counter
from itertools import product

import pytest

from lorimer.core.records.tasks import PassRate
from lorimer.curriculum.actions import ACTIONS, Action
from lorimer.curriculum.methods import make_plan
from lorimer.curriculum.milp import InfeasiblePlan, Option, PlanLimits, compute_objective, solve
from lorimer.curriculum.plan import Candidate, RewriteOffer

SKILLS = "xyz"


def seed(name, pass_rate, actions=ACTIONS, optional=()):
    rate = PassRate() if pass_rate is None else PassRate(attempts=1, reward_sum=pass_rate)
    return Candidate(
        name, rate, frozenset(), dict.fromkeys(actions, RewriteOffer(frozenset(), frozenset(optional)))
    )


def best(pass_rate, actions=ACTIONS):
    (choice,) = make_plan("paper", [seed("seed", pass_rate, actions)], PlanLimits()).choices
    return choice


def test_the_papers_worked_example():
    choice = best(0.747)
    assert (choice.action, choice.direction) == ("increase", "in_depth")
    assert (round(choice.predicted_pass_rate, 3), round(choice.score, 4)) == (0.497, 0.9999)


@pytest.mark.parametrize(("pass_rate", "action"), [(1, "increase"), (0, "reduce")])
def test_the_best_score_at_the_ends(pass_rate, action):
    assert (best(pass_rate).action, round(best(pass_rate).score, 4)) == (action, 0.4578)


def test_the_two_diversify_actions_tie_and_an_unmeasured_seed_takes_one():
    depth, breadth = (best(0.3, [Action("diversify", way)]) for way in ("in_depth", "in_breadth"))
    assert depth.score == breadth.score
    assert (best(None).action, best(None).score) == ("diversify", 1)


def test_breadth_moves_the_pass_rate_less():
    assert (best(0.6625).direction, best(0.6625).score) == ("in_breadth", pytest.approx(1))


def test_an_optional_skill_is_taken_only_to_meet_a_target():
    solution = make_plan(
        "paper", [seed(name, 0.5, optional=["git"]) for name in "abc"], PlanLimits(cover={"git": 2})
    )
    assert sorted(choice.added_skills for choice in solution.choices) == [[], ["git"], ["git"]]
    assert solution.objective == pytest.approx(3 - 2e-6, abs=1e-9)


def random_case(number):
    rng = random.Random(number)
    is_paper = number % 2

    def skills():
        return frozenset(rng.sample(SKILLS, rng.randint(0, 2)))

    def options():
        rewrites = [
            Option(one, round(rng.random(), 1), skills(), skills(), rng.randint(1, 5))
            for one in rng.sample(ACTIONS, 3)
        ]
        return rewrites + (
            [Option("leave", 0)]
            if is_paper
            else [Option("keep", rng.random() / 2, skills()), Option("retire", 0.3)]
        )

    seeds = [options() for _ in range(rng.randint(1, 5))]
    cover = {skill: rng.randint(0, len(seeds)) for skill in rng.sample(SKILLS, rng.randint(0, 3))}
    select = rng.randint(0, len(seeds))
    return seeds, PlanLimits(select, True, cover=cover) if is_paper else PlanLimits(
        select, False, rng.randint(0, 12), 1, cover
    )


def worth(chosen, limits):
    """None if the choice breaks a limit."""
    rewrites = [one for one in chosen if isinstance(one.move, Action)]
    lacking = Counter(limits.cover) - Counter(skill for one in chosen for skill in one.required)
    on_offer = Counter(skill for one in chosen for skill in one.optional - one.required)
    if limits.is_exact:
        fits = len(rewrites) == limits.select
    else:
        retired = sum(one.move == "retire" for one in chosen)
        fits = (
            len(rewrites) <= limits.select
            and sum(one.cost for one in rewrites) <= limits.budget
            and retired <= limits.retire
        )
    return (
        sum(one.score for one in chosen) - 1e-6 * lacking.total() if fits and not lacking - on_offer else None
    )


@pytest.mark.parametrize("first_core", [1, 300])
def test_it_equals_trying_everything_and_sometimes_beats_each_seeds_own_best(monkeypatch, first_core):
    monkeypatch.setattr("lorimer.curriculum.solver._FIRST_CORE_SIZE", first_core)
    kinds = Counter()
    for seeds, limits in map(random_case, range(160)):
        totals = [total for chosen in product(*seeds) if (total := worth(chosen, limits)) is not None]
        if not totals:
            with pytest.raises(InfeasiblePlan):
                solve(seeds, limits)
            kinds["infeasible"] += 1
            continue
        picks = solve(seeds, limits)
        assert compute_objective(picks) == pytest.approx(max(totals), abs=2e-7)
        assert worth([pick.option for pick in picks], limits) == pytest.approx(max(totals), abs=2e-7)
        # Each seed may take its own best rewrite, or none, and the best such mix is found.
        greedy = product(*([max(own[:3], key=lambda one: one.score), *own[3:]] for own in seeds))
        rivals = [total for chosen in greedy if (total := worth(chosen, limits)) is not None]
        kinds["better" if rivals and compute_objective(picks) > max(rivals) + 0.01 else "other"] += 1
    assert min(kinds["infeasible"], kinds["better"]) >= 5


def test_a_conflict_names_only_the_limits_that_cause_it():
    seeds = [
        [Option("keep", 1, frozenset("k")), Option(ACTIONS[0], 1, frozenset(own), cost=5)] for own in "abcd"
    ]
    cover = {"k": 1, "a": 1, "b": 1}
    with pytest.raises(InfeasiblePlan, match=r"^no plan covers a=1, b=1 within the budget of 9$"):
        solve(seeds, PlanLimits(select=3, budget=9, cover=cover))
    with pytest.raises(InfeasiblePlan, match=r"^no plan with select=1 covers a=1, b=1$"):
        solve(seeds, PlanLimits(select=1, budget=99, cover=cover))
