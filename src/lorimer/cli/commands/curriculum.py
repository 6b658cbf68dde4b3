"""`lorimer curriculum plan` chooses an action for each seed task, from a file of pass rates."""

from argparse import Namespace
from pathlib import Path

from lorimer.cli.arguments import Commands, add_command, add_group, add_json_flag, parse_count
from lorimer.core.errors import InputError
from lorimer.core.terminal import print_json, print_table
from lorimer.curriculum.actions import METHODS


def register(commands: Commands) -> None:
    subcommands = add_group(commands, "curriculum", "plan rewrites from pass rates")
    command = add_command(subcommands, "plan", plan, "choose an action for each seed task")
    command.add_argument(
        "file", type=Path, metavar="FILE", help="CSV or JSON Lines: task, attempts, passes, skills"
    )
    command.add_argument("--method", choices=METHODS, default="posterior", help="default: posterior")
    command.add_argument(
        "--select", type=parse_count, metavar="N", help="how many to rewrite: at most, or for paper exactly"
    )
    command.add_argument(
        "--budget", type=parse_count, metavar="N", help="the most that rewrites may cost, by the column cost"
    )
    command.add_argument("--cover", action="append", default=[], metavar="SKILL=COUNT", help="repeatable")
    add_json_flag(command)


def plan(arguments: Namespace) -> None:
    from lorimer.api.curriculum import plan_from_file
    from lorimer.curriculum.methods import is_baseline

    cover = dict(_parse_skill_target(text) for text in arguments.cover)
    if cover and is_baseline(arguments.method):
        raise InputError(f"--cover: {arguments.method} takes no notice of skills")
    if arguments.budget is not None and arguments.method == "paper":
        raise InputError("--budget: the paper's model has none")
    solution = plan_from_file(arguments.file, arguments.method, arguments.select, arguments.budget, cover)

    if arguments.json:
        print_json(solution.model_dump(exclude={"shifts"}))
        return
    rows = [
        [choice.task, choice.action, choice.direction or "", f"{choice.score:.4f}", choice.reason]
        for choice in solution.choices
    ]
    print_table(["task", "action", "direction", "score", "why"], rows)
    print(f"objective {solution.objective:.4f}")


def _parse_skill_target(text: str) -> tuple[str, int]:
    from lorimer.curriculum.skills import normalize_skill

    skill, _, count = (part.strip() for part in text.rpartition("="))
    if not skill or not count.isdecimal():
        raise InputError(f"--cover {text}: write it as SKILL=COUNT, like git=3")
    return normalize_skill(skill), int(count)
