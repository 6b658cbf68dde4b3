"""`lorimer tasks generate` writes built-in tasks as Harbor folders."""

from argparse import Namespace
from pathlib import Path

from lorimer.cli.arguments import Commands, add_command, parse_positive_count
from lorimer.core.wording import format_count
from lorimer.tasks.builtin.families import FAMILIES


def register(commands: Commands) -> None:
    command = add_command(commands, "generate", generate, "write built-in tasks as Harbor folders")
    command.add_argument("--count", required=True, type=parse_positive_count, metavar="N")
    command.add_argument("--out", required=True, type=Path, metavar="DIR")
    command.add_argument(
        "--family",
        action="append",
        choices=list(FAMILIES),
        metavar="NAME",
        help="one of %(choices)s; repeatable",
    )
    command.add_argument("--held-out", action="store_true", help="use the content that training never sees")
    command.add_argument("--seed", type=int, default=0)


def generate(arguments: Namespace) -> None:
    from lorimer.api.tasks.generating import generate_tasks

    generate_tasks(
        arguments.out,
        families=arguments.family or list(FAMILIES),
        count=arguments.count,
        split="held-out" if arguments.held_out else "train",
        seed=arguments.seed,
    )
    print(f"{format_count(arguments.count, 'task')} in {arguments.out}")
