"""`lorimer sync` sends MLflow the parts of a run that it missed."""

from argparse import Namespace

from lorimer.cli.arguments import Commands, add_command, create_progress


def register(commands: Commands) -> None:
    command = add_command(commands, "sync", sync, "give MLflow what it missed of a run while it was down")
    command.add_argument("run", metavar="RUN")


def sync(arguments: Namespace) -> None:
    from lorimer.api.runs import sync_with_mlflow

    run = sync_with_mlflow(arguments.run, create_progress())
    print(f"MLflow has all of {run.location}")
