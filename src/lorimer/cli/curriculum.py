"""`lorimer curriculum plan`."""

from argparse import Namespace

from lorimer.cli.output import print_json, print_table
from lorimer.curriculum.actions import ACTIONS
from lorimer.curriculum.milp import Candidate, solve
from lorimer.curriculum.seed_file import read_seeds
from lorimer.errors import InputError


def plan(arguments: Namespace) -> None:
    cover = dict(map(_target, arguments.cover))
    seeds = read_seeds(arguments.file)
    candidates = [Candidate(seed.task, seed.pass_rate, one, seed.skills) for seed in seeds for one in ACTIONS]
    solution = solve(candidates, len(seeds) if arguments.select is None else arguments.select, cover)
    if arguments.json:
        print_json(solution.model_dump(exclude={"choices": {"__all__": {"added_skills"}}}))
        return
    print_table(
        ["task", "pass rate", "action", "direction", "predicted", "score"],
        [
            [
                choice.task,
                "unmeasured" if choice.pass_rate is None else f"{choice.pass_rate:.3f}",
                choice.action,
                choice.direction,
                f"{choice.predicted_pass_rate:.3f}",
                f"{choice.score:.4f}",
            ]
            for choice in solution.choices
        ],
    )
    print(f"objective {solution.objective:.4f}")


def _target(text: str) -> tuple[str, int]:
    skill, _, count = (part.strip() for part in text.rpartition("="))
    if not skill or not count.isdecimal():
        raise InputError(f"--cover {text}: write it as SKILL=COUNT, like git=3")
    return skill, int(count)
