"""`lorimer run` runs the whole pipeline on this machine, or resumes it."""

from argparse import Namespace
from pathlib import Path

from lorimer.cli.arguments import Commands, add_command, add_set_flag, create_progress, get_flag_names
from lorimer.runs.names import GOALS


def register(commands: Commands) -> None:
    summary = "run the whole pipeline on this machine, or resume it"
    command = add_command(commands, "run", run, summary, is_resumable=lambda arguments: True)
    command.add_argument("config", type=Path, metavar="CONFIG", help="a TOML file")
    command.add_argument("--out", required=True, metavar="RUN", help="a folder, or s3://bucket/folder")
    command.add_argument("--goal", choices=GOALS, default="train", help="synthesize only rewrites the tasks")
    add_set_flag(command)


def run(arguments: Namespace) -> None:
    from lorimer.core.scratch import use_scratch_folder

    use_scratch_folder()

    from lorimer.api.runs import SkippedRun, start_run
    from lorimer.cli.continuing import suggest_continuing
    from lorimer.cli.tables import print_run_results

    with suggest_continuing(arguments):
        finished = start_run(
            arguments.config,
            arguments.out,
            arguments.set,
            create_progress(),
            goal=arguments.goal,
            names=get_flag_names("run"),
        )
    if not isinstance(finished, SkippedRun):
        print_run_results(finished)
