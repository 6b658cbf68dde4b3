"""`lorimer harness select` lists white-box harnesses to train on and to hold out, and their coverage."""

from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING

from lorimer.cli.arguments import Commands, add_command, add_json_flag, add_space_flag, parse_positive_count
from lorimer.core.errors import InputError
from lorimer.core.terminal import print_json

if TYPE_CHECKING:
    from lorimer.harness.whitebox.selection import Coverage


def register(commands: Commands) -> None:
    command = add_command(commands, "select", select, "list training and held-out harnesses")
    command.add_argument(
        "--size",
        type=parse_positive_count,
        metavar="N",
        help="how many to train on (default: the paper's 18)",
    )
    command.add_argument("--subset", choices=["balanced", "random", "all"], default="balanced")
    command.add_argument("--seed", type=int, default=0, help="for a random subset")
    command.add_argument(
        "--levels",
        nargs="+",
        action="extend",
        default=[],
        metavar="LEVEL",
        help="like C0 W0 W1: a factor that is named takes only those",
    )
    add_space_flag(command)
    add_json_flag(command)


def select(arguments: Namespace) -> None:
    from lorimer.harness.whitebox.selection import HarnessSelector, measure_coverage
    from lorimer.harness.whitebox.space_file import read_space

    if arguments.subset == "all" and arguments.size:
        raise InputError("--subset all takes no --size")
    factors = read_space(arguments.space).restrict_levels(arguments.levels)
    selector = HarnessSelector(factors)
    train, held_out = selector.select(arguments.size, arguments.subset, arguments.seed)
    sets = {"train": train, "held_out": held_out}
    coverage = {name: measure_coverage(harnesses, factors) for name, harnesses in sets.items()}

    if arguments.json:
        print_json({**sets, "coverage": {name: asdict(coverage[name]) for name in sets}})
        return
    for name, harnesses in sets.items():
        if harnesses:
            print(f"{name}: {' '.join(harnesses)}")
            print(f"  {len(harnesses)}, {_describe_coverage(coverage[name])}")
        else:
            print(f"{name}: none")
    if arguments.subset == "balanced" and not coverage["train"].orthogonal:
        sizes = ", ".join(str(size) for size in selector.list_orthogonal_sizes(3))
        print(f"That is not an orthogonal array. The smallest sizes that could make one are {sizes}.")


def _describe_coverage(coverage: "Coverage") -> str:
    if coverage.level_uses == (0, 0):
        return "since no factor varies"
    opening = "an orthogonal array:" if coverage.orthogonal else "with"
    description = f"{opening} each level {_format_uses(coverage.level_uses)}"
    if coverage.pairs:
        description += f", and each pair of levels {_format_uses(coverage.pair_uses)}"
        description += f" ({coverage.pairs_covered} of the {coverage.pairs} pairs occur)"
    return description


def _format_uses(uses: tuple[int, int]) -> str:
    fewest, most = uses
    if fewest != most:
        return f"{fewest} to {most} times"
    return "1 time" if most == 1 else f"{most} times"
