"""This module states the curriculum's optimisation problem: pick one option for each task.

Let x[o] be 1 if option o is picked and 0 otherwise, and let u[k] be the number of rewrites to which the
writer is asked to add skill k. The mixed-integer linear program is

    maximise    sum_o score[o] * x[o]  -  1e-6 * sum_k u[k]
    subject to  sum of x[o] over a task's options                   =  1          for each task
                sum of x[o] over rewrites                          <=  select     (= in the paper's method)
                sum of cost[o] * x[o] over rewrites                <=  budget
                sum of x[o] over options that retire a task        <=  retire
                sum of x[o] over options sure to have k  +  u[k]   >=  cover[k]   for each skill k
                sum of x[o] over options that could add k          >=  u[k] >= 0  for each skill k

The paper has a variable u for each task, action and skill, and a slack s for each skill:

    maximise    sum F * x  -  1e-6 * sum(optional u)  -  0.25 * sum s
    subject to  each seed takes at most one action;  sum x = N
                u = x for required skills;  u <= x for optional ones
                sum u[skill] + s[skill] >= target[skill];  0 <= s <= 0.2

The first form has the same optima with far fewer variables. A required u equals its x. Targets are whole
numbers, so a slack of 0.2 never helps. A skill's optional u matter only through their sum. And an option is
left out if another option of the same task is at least as good in every way.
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
from lorimer.curriculum.solver import NO_GROUP, MultipleChoiceMilp

_OPTIONAL_SKILL_COST = 1e-6
# This tolerance is fine enough to notice one needless optional skill.
_EXACT_TOLERANCE = _OPTIONAL_SKILL_COST / 10
_CONFLICT_SEARCH_SECONDS = 4

# These are the rows of the constraint matrix. Two rows for each skill follow them.
_SELECT_ROW = 0
_BUDGET_ROW = 1
_RETIRE_ROW = 2
_FIRST_SKILL_ROW = 3

# The paper's method has "leave" for a task that it does not select. Such a task covers no skill.
Move = Action | Literal["keep", "retire", "leave"]


@dataclass(frozen=True, slots=True)
class Option:
    """An option is one thing that the plan could do with a task."""

    move: Move
    score: float
    required: frozenset[str] = frozenset()  # the skills that the resulting task is sure to have
    optional: frozenset[str] = frozenset()  # the skills that could be added to it
    cost: float = 0


@dataclass(frozen=True)
class PlanLimits:
    """The limits are the right-hand sides of the constraints. None means that there is no limit."""

    select: int | None = None  # the maximum number of rewrites
    is_exact: bool = False  # whether there must be exactly `select` rewrites
    budget: float | None = None  # the maximum total cost of the rewrites
    retire: int | None = None  # the maximum number of retired tasks
    cover: Mapping[str, int] = field(default_factory=dict)  # the minimum number of tasks with each skill


@dataclass(frozen=True)
class Pick:
    """A pick is the option that the plan takes for a task, with the optional skills that it adds."""

    option: Option
    added_skills: list[str]


class InfeasiblePlan(InputError):
    """No plan is within the limits. `skills` are the coverage targets that take part in the conflict."""

    def __init__(self, message: str, skills: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.skills = skills


# Each x is a column of the matrix, and is given by the index of a task and one of that task's options.
_Columns = Sequence[tuple[int, Option]]


def solve(
    options_by_task: Sequence[Sequence[Option]], limits: PlanLimits, tolerance: float = _EXACT_TOLERANCE
) -> list[Pick]:
    """Return one pick for each task, with an objective that is within `tolerance` of the best."""
    _check_limits_are_reachable(options_by_task, limits)
    columns = [
        (task_index, option)
        for task_index, options in enumerate(options_by_task)
        for option in _drop_dominated(options, limits)
    ]
    if not columns:
        return []

    picked_columns = _build_milp(columns, limits).maximize(tolerance)
    if picked_columns is None:
        raise _explain_conflict(columns, limits)
    return _assign_optional_skills([columns[column][1] for column in picked_columns], limits.cover)


def compute_objective(picks: Sequence[Pick]) -> float:
    return sum(pick.option.score - _OPTIONAL_SKILL_COST * len(pick.added_skills) for pick in picks)


def _assign_optional_skills(picked: Sequence[Option], cover: Mapping[str, int]) -> list[Pick]:
    """Add each skill that is short of its target to the first options that can take it."""
    shortfall = Counter(cover) - Counter(skill for option in picked for skill in option.required)
    picks = []
    for option in picked:
        added = sorted(skill for skill in option.optional - option.required if shortfall[skill] > 0)
        shortfall.subtract(added)
        picks.append(Pick(option, added))
    return picks


def _drop_dominated(options: Sequence[Option], limits: PlanLimits) -> Iterator[Option]:
    """Yield a task's options, best first, except any that an earlier one matches in every constraint."""
    targets = limits.cover.keys()
    # These are plain tuples because this loop runs for every option of every task.
    kept: list[tuple[tuple[bool, bool], float, set[str], set[str]]] = []
    for option in sorted(options, key=lambda option: -option.score):
        kind = (isinstance(option.move, Action), option.move == "retire")
        cost = 0 if limits.budget is None else option.cost
        sure = targets & option.required
        possible = targets & (option.required | option.optional)
        for kept_kind, kept_cost, kept_sure, kept_possible in kept:
            if kept_kind == kind and kept_cost <= cost and kept_sure >= sure and kept_possible >= possible:
                break
        else:
            kept.append((kind, cost, sure, possible))
            yield option


def _build_milp(columns: _Columns, limits: PlanLimits) -> MultipleChoiceMilp:
    """Write the problem in this module's docstring as a matrix. The columns of u follow those of x."""
    cover_rows = {skill: _FIRST_SKILL_ROW + 2 * index for index, skill in enumerate(limits.cover)}
    # A skill's supply row keeps u[k] within the number of picked options that could add the skill.
    supply_rows = {skill: row + 1 for skill, row in cover_rows.items()}
    skill_count = len(cover_rows)

    entries: list[tuple[int, int, float]] = []  # row, column, coefficient
    for column, (_, option) in enumerate(columns):
        if isinstance(option.move, Action):
            entries += [(_SELECT_ROW, column, 1), (_BUDGET_ROW, column, option.cost)]
        elif option.move == "retire":
            entries.append((_RETIRE_ROW, column, 1))
        addable = option.optional - option.required
        entries += [(cover_rows[skill], column, 1) for skill in option.required if skill in cover_rows]
        entries += [(supply_rows[skill], column, 1) for skill in addable if skill in supply_rows]
    for column, skill in enumerate(limits.cover, len(columns)):
        entries += [(cover_rows[skill], column, 1), (supply_rows[skill], column, -1)]

    row_indices, column_indices, coefficients = np.array(entries).reshape(-1, 3).T
    matrix = sparse.csc_array(
        (coefficients, (row_indices.astype(int), column_indices.astype(int))),
        shape=(_FIRST_SKILL_ROW + 2 * skill_count, len(columns) + skill_count),
    )

    min_rewrites = (limits.select or 0) if limits.is_exact else -np.inf
    lower = [min_rewrites, -np.inf, -np.inf]
    upper = [np.inf if limit is None else limit for limit in (limits.select, limits.budget, limits.retire)]
    for target in limits.cover.values():
        lower += [target, 0]
        upper += [np.inf, np.inf]

    return MultipleChoiceMilp(
        gains=np.array([option.score for _, option in columns] + [-_OPTIONAL_SKILL_COST] * skill_count),
        groups=np.array([task_index for task_index, _ in columns] + [NO_GROUP] * skill_count),
        matrix=matrix,
        lower=np.array(lower),
        upper=np.array(upper),
    )


def _check_limits_are_reachable(options_by_task: Sequence[Sequence[Option]], limits: PlanLimits) -> None:
    """Raise InfeasiblePlan for a limit that cannot be met even by itself."""
    task_count = len(options_by_task)
    if limits.is_exact and (limits.select or 0) > task_count:
        raise InfeasiblePlan(f"cannot select {limits.select} of {format_count(task_count, 'seed')}")

    tasks_with_skill: Counter[str] = Counter()
    for options in options_by_task:
        tasks_with_skill.update(set().union(*(option.required | option.optional for option in options)))
    for skill, target in limits.cover.items():
        if target > tasks_with_skill[skill]:
            supply = format_count(tasks_with_skill[skill], "seed")
            raise InfeasiblePlan(f"cannot cover {skill}={target}: that skill is in {supply}", [skill])


def _explain_conflict(columns: _Columns, limits: PlanLimits) -> InfeasiblePlan:
    """Return an error that names only the limits which are in conflict.

    It drops each limit without which there is still no plan, until its time runs out.
    """
    deadline = time.monotonic() + _CONFLICT_SEARCH_SECONDS
    # If even the linear relaxation is infeasible, the search can use relaxations, which are much quicker.
    needs_integers = _build_milp(columns, limits).is_feasible(integral=False)

    def still_conflicts(relaxed: PlanLimits) -> bool:
        if time.monotonic() > deadline:
            return False
        return not _build_milp(columns, relaxed).is_feasible(needs_integers)

    # Targets are dropped in ever smaller chunks, because usually only a few of many are at fault.
    chunk_size = len(limits.cover)
    while chunk_size:
        skills = list(limits.cover)
        for start in range(0, len(skills), chunk_size):
            dropped = skills[start : start + chunk_size]
            cover = {skill: target for skill, target in limits.cover.items() if skill not in dropped}
            relaxed = replace(limits, cover=cover)
            if still_conflicts(relaxed):
                limits = relaxed
        chunk_size //= 2

    without_budget = replace(limits, budget=None)
    if still_conflicts(without_budget):
        limits = without_budget
    without_select = replace(limits, select=None, is_exact=False)
    if still_conflicts(without_select):
        limits = without_select
    return InfeasiblePlan(_describe_conflict(limits), list(limits.cover))


def _describe_conflict(limits: PlanLimits) -> str:
    if limits.select is None:
        subject = "plan"
    elif limits.is_exact:
        subject = f"choice of {format_count(limits.select, 'seed')}"
    else:
        subject = f"plan with select={limits.select}"
    targets = ", ".join(f"{skill}={target}" for skill, target in limits.cover.items())
    verb = f"covers {targets}" if targets else "is"
    within_budget = "" if limits.budget is None else f" within the budget of {limits.budget:,.0f}"
    return f"no {subject} {verb}{within_budget}"
