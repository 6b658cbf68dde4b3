"""`lorimer export` writes the episodes of a run or an evaluation in a format that other tools read."""

from argparse import Namespace
from pathlib import Path

from lorimer.cli.arguments import Commands, add_command, create_progress
from lorimer.core.errors import InputError

_EPISODE_KINDS = ("demonstration", "training", "evaluation")


def register(commands: Commands) -> None:
    command = add_command(commands, "export", export, "write a run's episodes as ATIF or Parquet")
    command.add_argument("run", metavar="RUN", help="a run, or an eval's --out")
    command.add_argument("--format", required=True, choices=["atif", "parquet"])
    command.add_argument(
        "--out", required=True, metavar="PATH", help="a new folder for atif, a new file for parquet"
    )
    command.add_argument("--kind", action="append", choices=_EPISODE_KINDS, help="repeatable (default: all)")
    command.add_argument("--passed", action="store_true", help="only episodes that passed")


def export(arguments: Namespace) -> None:
    from lorimer.export.writing import OutputExists, export_episodes
    from lorimer.store.locations import open_store

    store = open_store(arguments.run)
    kinds = arguments.kind or _EPISODE_KINDS
    try:
        export_episodes(
            store, arguments.format, Path(arguments.out), kinds, arguments.passed, create_progress()
        )
    except OutputExists as error:
        raise InputError(f"--out {error}") from error
    print(arguments.out)
