"""This module makes a plan by one of several methods: Lorimer's own, the paper's, or a baseline.

The first two give each candidate a list of scored options, and let the MILP in `milp.py` pick one from each
list. They differ in the scores. The baselines ignore pass rates, and solve nothing.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from lorimer.core.seeds import make_rng
from lorimer.curriculum.actions import ACTIONS, Action, Method, predict_pass_rate, score_pass_rate
from lorimer.curriculum.effects import RewritePairs, fit_effect
from lorimer.curriculum.milp import Option, Pick, PlanLimits, compute_objective, solve
from lorimer.curriculum.plan import Candidate, Choice, Solution
from lorimer.curriculum.posterior import BIN_RATES, BIN_SCORES, compute_posteriors

# Retiring a task frees its place in the pool for the others, which is worth a little less than the score
# of an untried task.
_RETIRE_SCORE = 0.3
# A rewrite may fail the gate and must be probed, so it has to beat keeping the task by this much.
_REWRITE_PENALTY = 0.01
# Scores are only estimates, and under a budget the solver would take very long to settle their last digits.
_TOLERANCE_PER_TASK = 1e-5
# A reason treats two scores as tied if they are this close.
_TIE_MARGIN = 1e-3

# This action has a shift of 0, so it predicts the pass rate of a task that stays as it is.
_NO_SHIFT = Action("diversify", "in_depth")
_BASELINE_ACTIONS: dict[str, tuple[Action, ...]] = {
    "fixed": (),
    "few-shot": (Action("diversify", "in_depth"),),
    "self-instruct": (Action("diversify", "in_breadth"),),
    "evol-instruct": (Action("increase", "in_depth"), Action("increase", "in_breadth")),
}


def is_baseline(method: Method) -> bool:
    """Return whether a method draws its rewrites at random, whatever the pass rates and skills."""
    return method in _BASELINE_ACTIONS


def make_plan(
    method: Method,
    candidates: Sequence[Candidate],
    limits: PlanLimits,
    measured: Mapping[Action, RewritePairs] | None = None,
    seed: object = 0,
) -> Solution:
    """Decide what becomes of each candidate. Raise InfeasiblePlan if no plan is within the limits.

    `measured` holds the earlier rewrites, to which the posterior method fits each action's effect.
    `seed` decides the baselines' random draws.
    """
    if method == "posterior":
        return _plan_by_posterior(candidates, limits, measured or {})
    if method == "paper":
        return _plan_as_in_paper(candidates, limits)
    if method == "easy-to-hard":
        return _plan_easy_to_hard(candidates, limits)
    return _plan_baseline(method, candidates, limits, seed)


def _plan_by_posterior(
    candidates: Sequence[Candidate], limits: PlanLimits, measured: Mapping[Action, RewritePairs]
) -> Solution:
    """Plan by expected scores.

    With P the posterior of a task's pass rate, T the fitted transition of an action and F the paper's score:

        keep     P . F
        rewrite  P . T . F  -  _REWRITE_PENALTY
        retire   _RETIRE_SCORE
    """
    posteriors = compute_posteriors([candidate.rate for candidate in candidates])
    effects = {action: fit_effect(action, measured.get(action, ())) for action in ACTIONS}
    is_tried = [bool(candidate.rate.attempts) for candidate in candidates]
    keep_scores = posteriors @ BIN_SCORES

    rewrite_scores: dict[Action, list[float]] = {}
    rewrite_rates: dict[Action, list[float]] = {}
    for action, effect in effects.items():
        expected_scores = posteriors @ (effect.transition @ BIN_SCORES)
        # The rewrite of an untried task is just another untried task.
        expected_scores = np.where(is_tried, expected_scores, keep_scores)
        rewrite_scores[action] = (expected_scores - _REWRITE_PENALTY).tolist()
        rewrite_rates[action] = (posteriors @ (effect.transition @ BIN_RATES)).tolist()

    options = []
    for index, (candidate, keep_score) in enumerate(zip(candidates, keep_scores.tolist(), strict=True)):
        scores = {action: rewrite_scores[action][index] for action in candidate.offers}
        keep = Option("keep", keep_score, candidate.skills)
        options.append([keep, *_list_rewrites(candidate, scores), Option("retire", _RETIRE_SCORE)])
    picks = solve(options, limits, _TOLERANCE_PER_TASK * len(candidates))

    predicted_rates = (posteriors @ BIN_RATES).tolist()
    for index, pick in enumerate(picks):
        if isinstance(pick.option.move, Action):
            predicted_rates[index] = rewrite_rates[pick.option.move][index]

    solution = _build_solution(candidates, options, picks, predicted_rates, limits)
    shifts = {str(action): effect.shift for action, effect in effects.items()}
    return solution.model_copy(update={"shifts": shifts})


def _plan_as_in_paper(candidates: Sequence[Candidate], limits: PlanLimits) -> Solution:
    """Plan exactly `limits.select` rewrites, each scored F(p'). The other tasks get no choice."""
    options = []
    for candidate in candidates:
        pass_rate = candidate.rate.mean
        scores = {
            action: score_pass_rate(predict_pass_rate(pass_rate, action)) for action in candidate.offers
        }
        options.append([*_list_rewrites(candidate, scores), Option("leave", 0)])

    select = len(candidates) if limits.select is None else limits.select
    limits = replace(limits, select=select, is_exact=True)
    picks = solve(options, limits)

    predicted_rates = []
    for candidate, pick in zip(candidates, picks, strict=True):
        move = pick.option.move
        predicted_rates.append(
            predict_pass_rate(candidate.rate.mean, move) if isinstance(move, Action) else 0
        )
    return _build_solution(candidates, options, picks, predicted_rates, limits)


def _plan_baseline(
    method: Method, candidates: Sequence[Candidate], limits: PlanLimits, seed: object
) -> Solution:
    """Plan rewrites of randomly drawn tasks. The choices carry the paper's scores, only for comparison."""
    rng = make_rng(method, seed)
    budget_left = math.inf if limits.budget is None else limits.budget
    drawn: dict[str, Action] = {}
    for candidate in rng.sample(candidates, len(candidates)):
        offered = [action for action in _BASELINE_ACTIONS[method] if action in candidate.offers]
        affordable = [action for action in offered if candidate.offers[action].cost <= budget_left]
        if affordable and len(drawn) != limits.select:
            drawn[candidate.task] = rng.choice(affordable)
            budget_left -= candidate.offers[drawn[candidate.task]].cost

    choices = []
    for candidate in candidates:
        action = drawn.get(candidate.task)
        rate = predict_pass_rate(candidate.rate.mean, action or _NO_SHIFT)
        option = Option(action or "keep", score_pass_rate(rate))
        decision = "drew it" if action else "leaves it as it is"
        reason = f"{method} {decision}, whatever its pass rate"
        choices.append(_build_choice(candidate, Pick(option, []), rate, reason))
    return Solution(objective=sum(choice.score for choice in choices), choices=choices)


def _plan_easy_to_hard(candidates: Sequence[Candidate], limits: PlanLimits) -> Solution:
    """Retire the `limits.retire` tasks that look hardest, and keep the others."""
    hardest_first = sorted(candidates, key=lambda candidate: candidate.apparent_difficulty, reverse=True)
    retired = {candidate.task for candidate in hardest_first[: limits.retire]}

    choices = []
    for candidate in candidates:
        rate = predict_pass_rate(candidate.rate.mean, _NO_SHIFT)
        if candidate.task in retired:
            option = Option("retire", 0)
            reason = "it looks too hard for this round"
        else:
            option = Option("keep", score_pass_rate(rate))
            reason = "it looks easy enough for this round"
        choices.append(_build_choice(candidate, Pick(option, []), rate, reason))
    return Solution(objective=sum(choice.score for choice in choices), choices=choices)


def _list_rewrites(candidate: Candidate, scores: Mapping[Action, float]) -> list[Option]:
    return [
        Option(action, scores[action], offer.skills, offer.optional, offer.cost)
        for action, offer in candidate.offers.items()
    ]


def _build_solution(
    candidates: Sequence[Candidate],
    options: list[list[Option]],
    picks: list[Pick],
    predicted_rates: list[float],
    limits: PlanLimits,
) -> Solution:
    """Turn the MILP's picks into choices, each with a reason that a user can read."""
    coverage = Counter(skill for pick in picks for skill in (*pick.option.required, *pick.added_skills))
    tight_skills = {skill for skill, target in limits.cover.items() if coverage[skill] <= target}
    is_select_used_up = sum(isinstance(pick.option.move, Action) for pick in picks) == limits.select

    choices = []
    for candidate, task_options, pick, rate in zip(candidates, options, picks, predicted_rates, strict=True):
        picked = pick.option
        if picked.move == "leave":
            continue
        others = (option for option in task_options if option is not picked)
        rival = max(others, key=lambda option: option.score)
        needed_skills = tight_skills & {*picked.required, *pick.added_skills}
        reason = _describe_pick(candidate, picked, rate)
        reason += _compare_with_rival(picked, rival, needed_skills, is_select_used_up)
        choices.append(_build_choice(candidate, pick, rate, reason))
    return Solution(objective=compute_objective(picks), choices=choices)


def _describe_pick(candidate: Candidate, picked: Option, predicted_rate: float) -> str:
    """Return the start of a reason, such as "passed 4 of 8; keep expects 0.50 and scores 0.78"."""
    rate = candidate.rate
    evidence = "unmeasured"
    if rate.attempts:
        total = round(rate.reward_sum, 1)
        attempts = round(rate.attempts, 1)
        if 0 <= total <= attempts:
            evidence = f"passed {total:z.10g} of {attempts:.10g}"
        else:
            evidence = f"mean reward {rate.reward_sum / rate.attempts:.3g}, n={attempts:.10g}"
    expectation = "" if picked.move == "retire" else f" expects {predicted_rate:.2f} and"
    return f"{evidence}; {picked.move}{expectation} scores {picked.score:.2f}"


def _compare_with_rival(
    picked: Option, rival: Option, needed_skills: set[str], is_select_used_up: bool
) -> str:
    """Return the end of a reason: how the task's best other option scores, and what ruled it out."""
    if rival.score <= picked.score + _TIE_MARGIN:
        covers = f"; it covers {', '.join(sorted(needed_skills))}" if needed_skills else ""
        return f", against {rival.score:.2f} for {rival.move}{covers}"

    lost_skills = sorted(needed_skills - rival.required)
    if lost_skills:
        obstacle = f"would leave {', '.join(lost_skills)} short of its target"
    elif rival.move == "retire":
        obstacle = "no more tasks may retire"
    elif is_select_used_up and not isinstance(picked.move, Action):
        obstacle = "select is used up on greater gains"
    elif rival.cost > picked.cost:
        obstacle = "the budget buys more elsewhere"
    else:
        obstacle = "the plan is as good without it"
    return f"; {rival.move} scores {rival.score:.2f}, but {obstacle}"


def _build_choice(candidate: Candidate, pick: Pick, predicted_rate: float, reason: str) -> Choice:
    move = pick.option.move
    rewrite = move if isinstance(move, Action) else None
    without_rewrite: Literal["keep", "retire"] = "retire" if move == "retire" else "keep"
    return Choice(
        task=candidate.task,
        action=rewrite.change if rewrite else without_rewrite,
        direction=rewrite.direction if rewrite else None,
        score=pick.option.score,
        pass_rate=candidate.rate.mean,
        predicted_pass_rate=predicted_rate,
        added_skills=pick.added_skills,
        reason=reason,
    )
