"""`lorimer curriculum plan`."""

from argparse import Namespace
from collections.abc import Sequence

from lorimer.core.errors import InputError
from lorimer.core.records import PassRate
from lorimer.core.terminal import print_json, print_table
from lorimer.curriculum.actions import ACTIONS
from lorimer.curriculum.methods import is_baseline, make_plan
from lorimer.curriculum.milp import PlanLimits
from lorimer.curriculum.plan import Candidate, RewriteOffer
from lorimer.curriculum.seed_file import SeedRow, read_seeds
from lorimer.curriculum.settings import CurriculumConfig
from lorimer.curriculum.skills import find_related_skills, normalize_skill


def plan(arguments: Namespace) -> None:
    cover, method = dict(map(_target, arguments.cover)), arguments.method
    if cover and is_baseline(method):
        raise InputError(f"--cover: {method} takes no notice of skills")
    if arguments.budget is not None and method == "paper":
        raise InputError("--budget: the paper's model has none")
    rows = read_seeds(arguments.file)
    retire = int(CurriculumConfig().retire_share * len(rows))
    limits = PlanLimits(select=arguments.select, budget=arguments.budget, retire=retire, cover=cover)
    solution = make_plan(method, _seeds(rows, may_add_skills=method == "posterior"), limits)
    if arguments.json:
        print_json(solution.model_dump(exclude={"shifts"}))
        return
    print_table(
        ["task", "action", "direction", "score", "why"],
        [
            [one.task, one.action, one.direction or "", f"{one.score:.4f}", one.reason]
            for one in solution.choices
        ],
    )
    print(f"objective {solution.objective:.4f}")


def _seeds(rows: Sequence[SeedRow], may_add_skills: bool) -> list[Candidate]:
    pool = [frozenset(row.skills) for row in rows]
    nearby = find_related_skills(pool) if may_add_skills else [frozenset()] * len(pool)
    seeds = []
    for row, skills, near in zip(rows, pool, nearby, strict=True):
        ways = {
            "in_depth": RewriteOffer(skills, cost=row.cost),
            "in_breadth": RewriteOffer(skills, near, row.cost),
        }
        rate = PassRate(attempts=row.attempts, reward_sum=row.passes)
        seeds.append(
            Candidate(row.task, rate, skills, {action: ways[action.direction] for action in ACTIONS})
        )
    return seeds


def _target(text: str) -> tuple[str, int]:
    skill, _, count = (part.strip() for part in text.rpartition("="))
    if not skill or not count.isdecimal():
        raise InputError(f"--cover {text}: write it as SKILL=COUNT, like git=3")
    return normalize_skill(skill), int(count)
