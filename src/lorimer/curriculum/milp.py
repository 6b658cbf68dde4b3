"""The paper's MILP: which seeds to rewrite, and how.

    maximise   sum F*x  -  1e-6 * sum(optional u)  -  0.25 * sum s
    such that  each seed takes at most one action;  sum x = N
               u = x for required skills;  u <= x for optional ones
               sum u[skill] + s[skill] >= target[skill];  0 <= s <= 0.2

A required u equals its x, so x stands in for it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import highspy
import numpy as np

from lorimer.curriculum.actions import Action, Change, Direction, frontier_score, predicted_pass_rate
from lorimer.errors import InputError, LorimerError
from lorimer.records import Record
from lorimer.text import counted

_OPTIONAL_SKILL_COST = 1e-6
_SLACK_COST = 0.25
_SLACK_CAP = 0.2


@dataclass(frozen=True)
class Candidate:
    """One action on one seed. The rewrite has the `required` skills, and may be given `optional` ones."""

    task: str
    pass_rate: float | None
    action: Action
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()

    @property
    def score(self) -> float:
        return frontier_score(predicted_pass_rate(self.pass_rate, self.action))


class Choice(Record):
    task: str
    action: Change
    direction: Direction
    score: float
    pass_rate: float | None
    predicted_pass_rate: float
    added_skills: list[str]


class Solution(Record):
    objective: float
    choices: list[Choice]


class Infeasible(InputError):
    """No choice of seeds meets the targets."""


def solve(candidates: Sequence[Candidate], select: int, cover: Mapping[str, int]) -> Solution:
    _refuse_the_impossible(candidates, select, cover)
    if not candidates:
        return Solution(objective=0.0, choices=[])
    program = _Program()
    picks = [program.variable(candidate.score) for candidate in candidates]
    by_seed: dict[str, list[int]] = defaultdict(list)
    by_skill: dict[str, list[int]] = defaultdict(list)
    extras: dict[int, dict[str, int]] = defaultdict(dict)
    for pick, candidate in zip(picks, candidates, strict=True):
        by_seed[candidate.task].append(pick)
        for skill in set(candidate.required):
            by_skill[skill].append(pick)
        for skill in sorted(set(candidate.optional) - set(candidate.required)):
            extras[pick][skill] = used = program.variable(-_OPTIONAL_SKILL_COST)
            program.constrain({used: 1, pick: -1}, at_most=0)
            by_skill[skill].append(used)
    for own in by_seed.values():
        program.constrain(dict.fromkeys(own, 1), at_most=1)
    program.constrain(dict.fromkeys(picks, 1), at_least=select, at_most=select)
    for skill, target in cover.items():
        slack = program.variable(-_SLACK_COST, upper=_SLACK_CAP, whole=False)
        program.constrain(dict.fromkeys([*by_skill[skill], slack], 1), at_least=target)
    solved = program.maximise()
    if solved is None:
        targets = ", ".join(f"{skill}={target}" for skill, target in cover.items())
        raise Infeasible(f"no choice of {counted(select, 'seed')} covers {targets}")
    objective, chosen = solved
    choices = [
        _choice(candidate, [skill for skill, used in extras[pick].items() if chosen[used]])
        for pick, candidate in zip(picks, candidates, strict=True)
        if chosen[pick]
    ]
    return Solution(objective=objective, choices=choices)


def _choice(candidate: Candidate, added_skills: list[str]) -> Choice:
    return Choice(
        task=candidate.task,
        action=candidate.action.change,
        direction=candidate.action.direction,
        score=candidate.score,
        pass_rate=candidate.pass_rate,
        predicted_pass_rate=predicted_pass_rate(candidate.pass_rate, candidate.action),
        added_skills=added_skills,
    )


def _refuse_the_impossible(candidates: Sequence[Candidate], select: int, cover: Mapping[str, int]) -> None:
    seeds = len({candidate.task for candidate in candidates})
    if select > seeds:
        raise Infeasible(f"cannot select {select} of {counted(seeds, 'seed')}")
    for skill, target in cover.items():
        able = len({one.task for one in candidates if skill in one.required or skill in one.optional})
        if target > able:
            raise Infeasible(f"cannot cover {skill}={target}: that skill is in {counted(able, 'seed')}")


class _Program:
    """Collects columns and hands them to HiGHS at once, which is much faster than one by one."""

    def __init__(self) -> None:
        self._columns: list[tuple[float, float, bool]] = []
        self._rows: list[tuple[Mapping[int, int], float, float]] = []

    def variable(self, gain: float, upper: float = 1, whole: bool = True) -> int:
        self._columns.append((gain, upper, whole))
        return len(self._columns) - 1

    def constrain(self, terms: Mapping[int, int], at_least: float = -np.inf, at_most: float = np.inf) -> None:
        self._rows.append((terms, at_least, at_most))

    def maximise(self) -> tuple[float, list[bool]] | None:
        model = highspy.HighsLp()
        model.sense_ = highspy.ObjSense.kMaximize
        model.num_col_, model.num_row_ = len(self._columns), len(self._rows)
        gains, uppers, whole = zip(*self._columns, strict=True)
        terms, lowest, highest = zip(*self._rows, strict=True)
        kinds = highspy.HighsVarType
        model.col_cost_, model.col_lower_, model.col_upper_ = np.array(gains), [0] * len(gains), list(uppers)
        model.integrality_ = [kinds.kInteger if is_whole else kinds.kContinuous for is_whole in whole]
        model.row_lower_, model.row_upper_ = list(lowest), list(highest)
        model.a_matrix_.format_ = highspy.MatrixFormat.kRowwise
        model.a_matrix_.start_ = np.cumsum([0, *map(len, terms)]).tolist()
        model.a_matrix_.index_ = [column for row in terms for column in row]
        model.a_matrix_.value_ = [weight for row in terms for weight in row.values()]
        solver = highspy.Highs()
        solver.silent()
        # The default gaps are wider than the cost of an optional skill.
        solver.setOptionValue("mip_rel_gap", 0.0)
        solver.setOptionValue("mip_abs_gap", _OPTIONAL_SKILL_COST / 100)
        # Presolve takes quadratic time on the row that holds every candidate.
        solver.setOptionValue("presolve", "off")
        solver.passModel(model)
        solver.run()
        status = solver.getModelStatus()
        if status == highspy.HighsModelStatus.kInfeasible:
            return None
        if status != highspy.HighsModelStatus.kOptimal:
            raise LorimerError(f"HiGHS found no plan: {solver.modelStatusToString(status)}")
        return solver.getObjectiveValue(), [value > 0.5 for value in solver.getSolution().col_value]
