import random

import pytest

from lorimer.core.records.tasks import PassRate
from lorimer.curriculum.actions import ACTIONS, Action
from lorimer.curriculum.effects import fit_effect
from lorimer.curriculum.methods import make_plan
from lorimer.curriculum.milp import PlanLimits
from lorimer.curriculum.pass_rates import decay_pass_rates
from lorimer.curriculum.plan import Candidate, RewriteOffer
from lorimer.curriculum.posterior import allocate_probes
from lorimer.curriculum.skills import find_related_skills, find_skills
from lorimer.tasks.harbor.reader import load_task
from support.tasks import make_task

EASIER = Action("reduce", "in_depth")


def rate(passes, attempts):
    return PassRate(attempts=attempts, reward_sum=passes)


def plan(rates, actions=ACTIONS, measured=None, method="posterior", **limits):
    offers = dict.fromkeys(actions, RewriteOffer(frozenset(), cost=10))
    seeds = [Candidate(f"t{at}", one, frozenset([f"s{at}"]), offers) for at, one in enumerate(rates)]
    return make_plan(method, seeds, PlanLimits(**limits), measured).choices


def test_tasks_move_towards_the_frontier_and_those_on_it_are_kept():
    assert [one.action for one in plan([rate(0, 8), rate(8, 16), rate(8, 8)])] == [
        "reduce",
        "keep",
        "increase",
    ]


def test_the_same_mean_scores_less_when_it_is_less_sure():
    unsure, sure = plan([rate(1, 2), rate(50, 100)], actions=())
    assert unsure.score < 0.65 < 0.95 < sure.score


def test_a_hopeless_task_retires_until_what_is_known_of_it_has_faded():
    hopeless = rate(0, 40)
    faded = decay_pass_rates({"t": hopeless}, [{}] * 50, half_life=10)["t"]
    assert faded.attempts == pytest.approx(1.25)
    assert [one.action for one in plan([hopeless, faded], actions=())] == ["retire", "keep"]


def test_a_mastered_task_retires_after_one_group_unless_it_can_be_made_harder():
    alike = [Action("diversify", "in_depth"), EASIER]
    assert [one.action for one in plan([rate(6, 6), rate(4, 6)], actions=alike)] == ["retire", "keep"]
    assert [one.action for one in plan([rate(6, 6)])] == ["increase"]


def test_an_untried_task_is_attempted_before_it_is_rewritten():
    assert [one.action for one in plan([PassRate()])] == ["keep"]


def test_each_limit_binds_and_is_given_as_the_reason():
    def passed_over(rates, **options):
        return [one.reason.partition(", but ")[2] for one in plan(rates, **options)]

    never = [rate(0, 40), rate(0, 30)]
    assert passed_over(never, actions=(), retire=1) == ["", "no more tasks may retire"]
    assert passed_over(never, actions=(), cover={"s0": 1}) == ["would leave s0 short of its target", ""]
    hard = [rate(2, 8), rate(1, 8)]
    assert passed_over(hard, budget=19) == ["the budget buys more elsewhere", ""]
    assert passed_over(hard, select=1) == ["select is used up on greater gains", ""]


def test_newer_batches_count_for_more():
    rates = decay_pass_rates({}, [{"t": rate(0, 8)}, {}, {"t": rate(8, 8)}], half_life=1)
    assert (rates["t"].attempts, rates["t"].mean) == (5, 0.8)


def test_probes_go_to_untried_tasks_and_then_to_the_most_doubtful():
    rates = {"sure": rate(0, 30), "never": rate(0, 2), "mixed": rate(1, 2), "new": PassRate()}
    assert allocate_probes(rates, 1) == {"new": 1}
    given = allocate_probes(rates, 12)
    assert given.total() == 12 and given["mixed"] > given["never"] > given["sure"] == 0


def rewrites(shift, count=150):
    rng = random.Random(0)

    def attempted(chance):
        return rate(sum(rng.random() < chance for _ in range(8)), 8)

    chances = [rng.betavariate(0.5, 0.5) for _ in range(count)]
    return [(attempted(chance), attempted(chance + shift)) for chance in chances]


@pytest.mark.parametrize("shift", [0.0, 0.5, -0.2])
def test_an_effect_starts_at_the_papers_and_moves_to_what_is_measured(shift):
    assert fit_effect(EASIER, []).shift == pytest.approx(0.25, abs=1e-3)
    assert fit_effect(EASIER, rewrites(shift)).shift == pytest.approx(shift, abs=0.05)


def test_an_action_that_was_measured_to_do_nothing_gives_way():
    (before,) = plan([rate(0, 8)])
    (after,) = plan([rate(0, 8)], measured={EASIER: rewrites(0)})
    assert (before.rewrite, after.rewrite) == (EASIER, ("reduce", "in_breadth"))


@pytest.mark.parametrize(
    ("method", "moves"),
    [
        ("fixed", set()),
        ("few-shot", {("diversify", "in_depth")}),
        ("self-instruct", {("diversify", "in_breadth")}),
        ("evol-instruct", {("increase", "in_depth"), ("increase", "in_breadth")}),
    ],
)
def test_baselines_take_no_notice_of_pass_rates(method, moves):
    hard, easy = (
        [one.rewrite for one in plan([rate(passes, 8)] * 20, method=method, select=15)] for passes in (0, 8)
    )
    assert hard == easy and set(hard) == {None, *moves} and hard.count(None) == (5 if moves else 20)


def test_skills_come_from_metadata_or_else_from_the_solution(tmp_path):
    solution = {
        "solution/solve.sh": "#!/bin/bash\n# curl\ngit log | awk '{tar}' > a\ncat <<E\nmake it\nE\n",
        "environment/a.csv": "",
    }
    declared = {"task.toml": '[task]\nkeywords = ["Version Control"]\n[metadata]\ntags = ["git"]'}
    assert find_skills(load_task(make_task(tmp_path / "a", solution))) == {"git", "text", "csv"}
    assert find_skills(load_task(make_task(tmp_path / "b", solution | declared))) == {
        "git",
        "version-control",
    }
    assert find_related_skills([frozenset("a"), frozenset("ab"), frozenset("c")]) == [{"b"}, set(), set()]


def test_a_reward_outside_0_to_1_is_not_given_as_a_number_of_passes():
    reasons = [choice.reason for choice in plan([rate(-2, 8), rate(20, 8)])]
    assert [reason.split(";")[0] for reason in reasons] == ["mean reward -0.25, n=8", "mean reward 2.5, n=8"]
