"""`lorimer series` shows a series of scheduled runs, approves its waiting model, or rolls one back."""

from argparse import Namespace

from lorimer.cli.arguments import Commands, add_command, add_group, add_json_flag, create_progress
from lorimer.core.terminal import print_json, print_table

_SERIES_HELP = "its name under LORIMER_STORE, or FOLDER/NAME"


def register(commands: Commands) -> None:
    subcommands = add_group(commands, "series", "look at scheduled runs, approve a model or roll one back")

    command = add_command(subcommands, "status", status, "show its champion, and what became of each run")
    command.add_argument("series", metavar="SERIES", help=_SERIES_HELP)
    add_json_flag(command)

    command = add_command(subcommands, "approve", approve, "promote the model that is waiting")
    command.add_argument("series", metavar="SERIES", help=_SERIES_HELP)
    command.add_argument("--run", metavar="NAME", help="refuse unless it is this run's")

    command = add_command(subcommands, "rollback", rollback, "go back to the champion before this one")
    command.add_argument("series", metavar="SERIES", help=_SERIES_HELP)


def status(arguments: Namespace) -> None:
    from lorimer.api.series import locate_models, open_series

    series = open_series(arguments.series)
    state = series.load_state()
    models = locate_models(series, state)
    if arguments.json:
        summary = state.model_dump(mode="json", include={"champion", "latest", "pending", "history"})
        print_json(summary | {"models": models})
        return

    active_run = series.locate(state.active.run) if state.active else None
    for title, location in (models | {"begun": active_run}).items():
        if location:
            print(f"{title:10}{location}")
    if state.history:
        rows = [
            (f"{event.time:%Y-%m-%d %H:%M}", event.run, event.kind, event.text) for event in state.history
        ]
        print()
        print_table(["UTC", "run", "outcome", "why"], rows)


def approve(arguments: Namespace) -> None:
    from lorimer.api.series import open_series
    from lorimer.runs.series import promotion

    promotion.approve(open_series(arguments.series), arguments.run, create_progress())


def rollback(arguments: Namespace) -> None:
    from lorimer.api.series import open_series
    from lorimer.runs.series import promotion

    promotion.roll_back(open_series(arguments.series), create_progress())
