"""The ways to plan: Lorimer's, the paper's, and the paper's baselines."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lorimer.core.records import PassRate
from lorimer.core.seeds import make_rng
from lorimer.curriculum.actions import ACTIONS, Action, Method, frontier_score, predicted_pass_rate
from lorimer.curriculum.effects import fit
from lorimer.curriculum.milp import Option, Pick, PlanLimits, objective, solve
from lorimer.curriculum.plan import Candidate, Choice, Solution
from lorimer.curriculum.posterior import RATES, SCORES, beliefs

Measured = Mapping[Action, Sequence[tuple[PassRate, PassRate]]]

# What a place in the pool is worth to the other tasks: a little less than an untried one scores.
RETIRING_SCORE = 0.3
# A rewrite may fail the gate and must be probed, so it has to beat keeping by this much.
_BOTHER = 0.01
# Scores are estimates, and a budget would make the last digits very slow to settle.
_TOLERANCE_A_SEED = 1e-5
_BASELINES: dict[str, tuple[Action, ...]] = {
    "fixed": (),
    "few-shot": (Action("diversify", "in_depth"),),
    "self-instruct": (Action("diversify", "in_breadth"),),
    "evol-instruct": (Action("increase", "in_depth"), Action("increase", "in_breadth")),
}


def is_baseline(method: Method) -> bool:
    return method in _BASELINES


def make_plan(
    method: Method,
    seeds: Sequence[Candidate],
    limits: PlanLimits,
    measured: Measured | None = None,
    seed: object = 0,
) -> Solution:
    if method == "posterior":
        return _by_posterior(seeds, limits, measured or {})
    if method == "easy-to-hard":
        return _easiest(seeds, limits)
    return _as_published(seeds, limits) if method == "paper" else _at_random(method, seeds, limits, seed)


def _by_posterior(seeds: Sequence[Candidate], limits: PlanLimits, measured: Measured) -> Solution:
    now = beliefs([one.rate for one in seeds])
    effects = {action: fit(action, measured.get(action, ())) for action in ACTIONS}
    kept, is_tried = now @ SCORES, [bool(one.rate.attempts) for one in seeds]
    # The rewrite of an untried task is just another untried task.
    scores = {
        action: (np.where(is_tried, now @ (effect.moves @ SCORES), kept) - _BOTHER).tolist()
        for action, effect in effects.items()
    }
    rates = {action: (now @ (effect.moves @ RATES)).tolist() for action, effect in effects.items()}
    options = [
        [
            Option("keep", keeping, one.skills),
            *_rewrites(one, {action: scores[action][at] for action in one.offers}),
            Option("retire", RETIRING_SCORE),
        ]
        for at, (one, keeping) in enumerate(zip(seeds, kept.tolist(), strict=True))
    ]
    picks = solve(options, limits, _TOLERANCE_A_SEED * len(seeds))
    predicted = [
        rates[pick.option.move][at] if isinstance(pick.option.move, Action) else mean
        for at, (pick, mean) in enumerate(zip(picks, (now @ RATES).tolist(), strict=True))
    ]
    solution = _explained(seeds, options, picks, predicted, limits)
    return solution.model_copy(update={"shifts": {str(action): one.shift for action, one in effects.items()}})


def _as_published(seeds: Sequence[Candidate], limits: PlanLimits) -> Solution:
    options = [
        [
            *_rewrites(one, {action: _published_score(one, action) for action in one.offers}),
            Option("leave", 0),
        ]
        for one in seeds
    ]
    limits = replace(limits, select=len(seeds) if limits.select is None else limits.select, is_exact=True)
    picks = solve(options, limits)
    predicted = [
        predicted_pass_rate(one.rate.mean, pick.option.move) if isinstance(pick.option.move, Action) else 0
        for one, pick in zip(seeds, picks, strict=True)
    ]
    return _explained(seeds, options, picks, predicted, limits)


def _at_random(method: Method, seeds: Sequence[Candidate], limits: PlanLimits, seed: object) -> Solution:
    """Blind to pass rates. Its scores are the paper's, to compare by."""
    rng, left = make_rng(method, seed), float("inf") if limits.budget is None else limits.budget
    taken: dict[str, Action] = {}
    for one in rng.sample(seeds, len(seeds)):
        affordable = [
            action
            for action in _BASELINES[method]
            if action in one.offers and one.offers[action].cost <= left
        ]
        if affordable and len(taken) != limits.select:
            taken[one.task] = rng.choice(affordable)
            left -= one.offers[taken[one.task]].cost
    choices = []
    for one in seeds:
        action = taken.get(one.task)
        rate = predicted_pass_rate(one.rate.mean, action or Action("diversify", "in_depth"))
        reason = f"{method} {'drew it' if action else 'leaves it as it is'}, whatever its pass rate"
        choices.append(_choice(one, Pick(Option(action or "keep", frontier_score(rate)), []), rate, reason))
    return Solution(objective=sum(choice.score for choice in choices), choices=choices)


def _easiest(seeds: Sequence[Candidate], limits: PlanLimits) -> Solution:
    waiting = {one.task for one in sorted(seeds, key=lambda one: one.looks, reverse=True)[: limits.retire]}
    choices = []
    for one in seeds:
        rate = predicted_pass_rate(one.rate.mean, Action("diversify", "in_depth"))
        option = Option("retire", 0) if one.task in waiting else Option("keep", frontier_score(rate))
        reason = f"it looks {'too hard' if one.task in waiting else 'easy enough'} for this round"
        choices.append(_choice(one, Pick(option, []), rate, reason))
    return Solution(objective=sum(choice.score for choice in choices), choices=choices)


def _published_score(seed: Candidate, action: Action) -> float:
    return frontier_score(predicted_pass_rate(seed.rate.mean, action))


def _rewrites(seed: Candidate, scores: Mapping[Action, float]) -> list[Option]:
    return [
        Option(action, scores[action], one.skills, one.optional, one.cost)
        for action, one in seed.offers.items()
    ]


def _explained(
    seeds: Sequence[Candidate],
    options: list[list[Option]],
    picks: list[Pick],
    predicted: list[float],
    limits: PlanLimits,
) -> Solution:
    covered = Counter(skill for pick in picks for skill in (*pick.option.required, *pick.added_skills))
    scarce = {skill for skill, target in limits.cover.items() if covered[skill] <= target}
    is_full = sum(isinstance(pick.option.move, Action) for pick in picks) == limits.select
    choices = []
    for one, own, pick, rate in zip(seeds, options, picks, predicted, strict=True):
        if (option := pick.option).move == "leave":
            continue
        rival = max((other for other in own if other is not option), key=lambda other: other.score)
        covers = scarce & {*option.required, *pick.added_skills}
        seen = (
            f"passed {round(one.rate.reward_sum, 1):.10g} of {round(one.rate.attempts, 1):.10g}"
            if one.rate.attempts
            else "unmeasured"
        )
        outcome = "" if option.move == "retire" else f" expects {rate:.2f} and"
        reason = f"{seen}; {option.move}{outcome} scores {option.score:.2f}"
        if rival.score <= option.score + 1e-3:
            reason += f", against {rival.score:.2f} for {rival.move}"
            reason += f"; it covers {', '.join(sorted(covers))}" if covers else ""
        else:
            lost = sorted(covers - rival.required)
            reason += (
                f"; {rival.move} scores {rival.score:.2f}, but {_obstacle(option, rival, lost, is_full)}"
            )
        choices.append(_choice(one, pick, rate, reason))
    return Solution(objective=objective(picks), choices=choices)


def _obstacle(option: Option, rival: Option, lost: list[str], is_full: bool) -> str:
    if lost:
        return f"would leave {', '.join(lost)} short of its target"
    if rival.move == "retire":
        return "no more tasks may retire"
    if is_full and not isinstance(option.move, Action):
        return "select is used up on greater gains"
    return "the budget buys more elsewhere" if rival.cost > option.cost else "the plan is as good without it"


def _choice(seed: Candidate, pick: Pick, predicted: float, reason: str) -> Choice:
    move = pick.option.move
    return Choice(
        task=seed.task,
        action=move.change if isinstance(move, Action) else "retire" if move == "retire" else "keep",
        direction=move.direction if isinstance(move, Action) else None,
        score=pick.option.score,
        pass_rate=seed.rate.mean,
        predicted_pass_rate=predicted,
        added_skills=pick.added_skills,
        reason=reason,
    )
