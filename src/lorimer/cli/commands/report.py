"""`lorimer report` writes the report of a run or an evaluation, from whatever has finished."""

from argparse import Namespace

from lorimer.cli.arguments import Commands, add_command, create_progress


def register(commands: Commands) -> None:
    command = add_command(commands, "report", report, "write RUN/report.html from what is finished")
    command.add_argument("run", metavar="RUN")


def report(arguments: Namespace) -> None:
    from lorimer.api.runs import refresh_report

    print(refresh_report(arguments.run, create_progress()))
