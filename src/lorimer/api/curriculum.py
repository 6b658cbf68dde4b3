"""This module plans rewrites from a file of pass rates, outside a run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from lorimer.core.records.tasks import PassRate
from lorimer.curriculum.actions import ACTIONS, Method
from lorimer.curriculum.methods import make_plan
from lorimer.curriculum.milp import PlanLimits
from lorimer.curriculum.plan import Candidate, RewriteOffer, Solution
from lorimer.curriculum.seed_file import SeedRow, read_seeds
from lorimer.curriculum.settings import CurriculumConfig
from lorimer.curriculum.skills import find_related_skills


def plan_from_file(
    file: Path, method: Method, select: int | None, budget: int | None, cover: Mapping[str, int]
) -> Solution:
    """Choose an action for each seed task that the file lists."""
    rows = read_seeds(file)
    max_retired = int(CurriculumConfig().retire_share * len(rows))
    limits = PlanLimits(select=select, budget=budget, retire=max_retired, cover=cover)
    return make_plan(method, _build_candidates(rows, may_add_skills=method == "posterior"), limits)


def _build_candidates(rows: Sequence[SeedRow], may_add_skills: bool) -> list[Candidate]:
    """Offer every action for every task, since a file does not say which rewrites are possible."""
    skill_sets = [frozenset(row.skills) for row in rows]
    related_sets = find_related_skills(skill_sets) if may_add_skills else [frozenset()] * len(rows)

    candidates = []
    for row, skills, related in zip(rows, skill_sets, related_sets, strict=True):
        offer_by_direction = {
            "in_depth": RewriteOffer(skills, cost=row.cost),
            "in_breadth": RewriteOffer(skills, related, row.cost),
        }
        offers = {action: offer_by_direction[action.direction] for action in ACTIONS}
        rate = PassRate(attempts=row.attempts, reward_sum=row.passes)
        candidates.append(Candidate(row.task, rate, skills, offers))
    return candidates
