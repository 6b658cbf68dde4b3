"""The MILP: one option for each seed, for the highest total score within the limits.

The paper's is

    maximise   sum F*x  -  1e-6 * sum(optional u)  -  0.25 * sum s
    such that  each seed takes at most one action;  sum x = N
               u = x for required skills;  u <= x for optional ones
               sum u[skill] + s[skill] >= target[skill];  0 <= s <= 0.2

This has the same optima with far fewer variables. A required u is its x. Targets are whole, so a slack of 0.2
never helps. A skill's optional u matter only through their sum. And an option is left out if another of the
same seed is as good in every way.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from scipy import sparse

from lorimer.core.errors import InputError
from lorimer.core.wording import format_count
from lorimer.curriculum.actions import Action
from lorimer.curriculum.solver import Program

OPTIONAL_SKILL_COST = 1e-6
EXACT = OPTIONAL_SKILL_COST / 10
_NARROWING_SECONDS = 4

Move = Action | Literal["keep", "retire", "leave"]


@dataclass(frozen=True, slots=True)
class Option:
    """What it gives has the `required` skills, and may be given `optional` ones."""

    move: Move
    score: float
    required: frozenset[str] = frozenset()
    optional: frozenset[str] = frozenset()
    cost: float = 0


@dataclass(frozen=True)
class PlanLimits:
    """None is no limit. `select` counts rewrites: it is the most, or with `is_exact` their number."""

    select: int | None = None
    is_exact: bool = False
    budget: float | None = None
    retire: int | None = None
    cover: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Pick:
    option: Option
    added_skills: list[str]


class InfeasiblePlan(InputError):
    """`skills` are the targets that take part in the conflict."""

    def __init__(self, message: str, skills: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.skills = skills


def solve(seeds: Sequence[Sequence[Option]], limits: PlanLimits, tolerance: float = EXACT) -> list[Pick]:
    """One pick for each seed's options."""
    _refuse_the_impossible(seeds, limits)
    options = [(at, one) for at, own in enumerate(seeds) for one in _undominated(own, limits)]
    if not options:
        return []
    picked = _program(options, limits).maximise(tolerance)
    if picked is None:
        raise _conflict(options, limits)
    chosen = [options[column][1] for column in picked]
    lacking = Counter(limits.cover) - Counter(skill for one in chosen for skill in one.required)
    picks = []
    for one in chosen:
        added = sorted(skill for skill in one.optional - one.required if lacking[skill] > 0)
        lacking.subtract(added)
        picks.append(Pick(one, added))
    return picks


def objective(picks: Sequence[Pick]) -> float:
    return sum(pick.option.score - OPTIONAL_SKILL_COST * len(pick.added_skills) for pick in picks)


def _undominated(options: Sequence[Option], limits: PlanLimits) -> Iterator[Option]:
    wanted = limits.cover.keys()
    kept: list[tuple[tuple[bool, bool], float, set[str], set[str]]] = []
    for one in sorted(options, key=lambda one: -one.score):
        kind = (isinstance(one.move, Action), one.move == "retire")
        cost = 0 if limits.budget is None else one.cost
        sure, able = wanted & one.required, wanted & (one.required | one.optional)
        if not any(kind == its[0] and its[1] <= cost and its[2] >= sure and its[3] >= able for its in kept):
            kept.append((kind, cost, sure, able))
            yield one


def _program(options: Sequence[tuple[int, Option]], limits: PlanLimits) -> Program:
    """A skill has two rows: one for its target, and one that holds its optional uses to those on offer."""
    row_of = {skill: 3 + 2 * at for at, skill in enumerate(limits.cover)}
    entries: list[tuple[int, int, float]] = []
    for column, (_, one) in enumerate(options):
        if isinstance(one.move, Action):
            entries += [(0, column, 1), (1, column, one.cost)]
        elif one.move == "retire":
            entries.append((2, column, 1))
        entries += [(row_of[skill], column, 1) for skill in one.required if skill in row_of]
        entries += [
            (row_of[skill] + 1, column, 1) for skill in one.optional - one.required if skill in row_of
        ]
    for column, row in enumerate(row_of.values(), len(options)):
        entries += [(row, column, 1), (row + 1, column, -1)]
    rows, columns, values = np.array(entries).reshape(-1, 3).T
    shape = (3 + 2 * len(row_of), len(options) + len(row_of))
    lowest = [(limits.select or 0) if limits.is_exact else -np.inf, -np.inf, -np.inf]
    highest = [np.inf if most is None else most for most in (limits.select, limits.budget, limits.retire)]
    return Program(
        gains=np.array([one.score for _, one in options] + [-OPTIONAL_SKILL_COST] * len(row_of)),
        groups=np.array([seed for seed, _ in options] + [-1] * len(row_of)),
        rows=sparse.csc_array((values, (rows.astype(int), columns.astype(int))), shape=shape),
        lowest=np.array(lowest + [bound for target in limits.cover.values() for bound in (target, 0)]),
        highest=np.array(highest + [np.inf] * 2 * len(row_of)),
    )


def _refuse_the_impossible(seeds: Sequence[Sequence[Option]], limits: PlanLimits) -> None:
    if limits.is_exact and (limits.select or 0) > len(seeds):
        raise InfeasiblePlan(f"cannot select {limits.select} of {format_count(len(seeds), 'seed')}")
    able = Counter(
        skill for own in seeds for skill in set().union(*(one.required | one.optional for one in own))
    )
    for skill, target in limits.cover.items():
        if target > able[skill]:
            raise InfeasiblePlan(
                f"cannot cover {skill}={target}: that skill is in {format_count(able[skill], 'seed')}",
                [skill],
            )


def _conflict(options: Sequence[tuple[int, Option]], limits: PlanLimits) -> InfeasiblePlan:
    """Drops each limit without which there is still no plan, for as long as that is quick."""
    deadline = time.monotonic() + _NARROWING_SECONDS
    whole = _program(options, limits).can_be_met(whole=False)

    def without(fewer: PlanLimits) -> PlanLimits:
        is_needed = time.monotonic() > deadline or _program(options, fewer).can_be_met(whole)
        return limits if is_needed else fewer

    skills, size = list(limits.cover), len(limits.cover)
    while size:  # by halves, since few of many targets are usually at fault
        for start in range(0, len(skills), size):
            dropped = skills[start : start + size]
            limits = without(
                replace(limits, cover={name: n for name, n in limits.cover.items() if name not in dropped})
            )
        skills, size = list(limits.cover), size // 2
    limits = without(replace(limits, budget=None))
    limits = without(replace(limits, select=None, is_exact=False))
    plan = "plan"
    if limits.select is not None:
        plan = (
            f"choice of {format_count(limits.select, 'seed')}"
            if limits.is_exact
            else f"plan with select={limits.select}"
        )
    targets = ", ".join(f"{skill}={target}" for skill, target in limits.cover.items())
    within = "" if limits.budget is None else f" within the budget of {limits.budget:,.0f}"
    return InfeasiblePlan(f"no {plan} {f'covers {targets}' if targets else 'is'}{within}", skills)
