"""`lorimer stage` runs one stage of a run. It is the command of each container in a pipeline."""

from argparse import SUPPRESS, Namespace
from collections.abc import Collection, Sequence
from pathlib import Path

from lorimer.cli.arguments import Commands, add_command, create_progress, parse_count, parse_positive_count
from lorimer.core.errors import InputError
from lorimer.runs.names import FIRST_STAGE, GOALS, ROUND_STAGES, STAGES


def register(commands: Commands) -> None:
    summary = "run one stage, as a container does"
    command = add_command(commands, "stage", stage, summary, is_resumable=lambda arguments: True)
    command.add_argument("name", choices=STAGES, metavar="NAME", help="one of %(choices)s")
    command.add_argument("--run", required=True, metavar="RUN", help="a folder, or s3://bucket/folder")
    command.add_argument("--round", type=parse_positive_count, metavar="N", help="for the stages of a round")
    command.add_argument("--worker", type=parse_positive_count, default=1, metavar="N", help="for rollout")
    command.add_argument(
        "--retries", type=parse_count, default=0, metavar="N", help="after a failure that may pass"
    )

    command.add_argument("--config", type=Path, help="for start: a TOML file")
    command.add_argument("--goal", choices=GOALS, default="train", help="for start")
    command.add_argument(
        "--field", action="append", default=[], metavar="KEY=VALUE", help="for start, unless empty"
    )
    command.add_argument("--settings", default="", metavar="TEXT", help="for start: KEY=VALUE KEY=VALUE ...")

    command.add_argument("--output", action="append", default=[], metavar="NAME=FILE", help="repeatable")
    command.add_argument("--kubeflow-input", help=SUPPRESS)


def stage(arguments: Namespace) -> None:
    from lorimer.core.scratch import use_scratch_folder

    use_scratch_folder()

    from lorimer.api.stage import StageRequest, StartForm, execute_stage
    from lorimer.api.stage_outputs import OUTPUTS
    from lorimer.core.mounts import load_mounted_variables
    from lorimer.core.open_files import raise_open_file_limit

    load_mounted_variables()
    raise_open_file_limit()
    _check_flags_suit_stage(arguments)

    request = StageRequest(
        name=arguments.name,
        location=arguments.run,
        round_number=arguments.round,
        worker=arguments.worker,
        retries=arguments.retries,
        form=StartForm(arguments.goal, arguments.config, arguments.field, arguments.settings),
        output_files=_parse_outputs(arguments.output, OUTPUTS),
        kubeflow_input=arguments.kubeflow_input,
    )
    execute_stage(request, create_progress())


def _check_flags_suit_stage(arguments: Namespace) -> None:
    name = arguments.name
    if name != FIRST_STAGE and (arguments.config or arguments.field or arguments.settings):
        raise InputError(f"{FIRST_STAGE}, and no other stage, takes --config, --field and --settings")
    if name in ROUND_STAGES and arguments.round is None:
        raise InputError(f"{name} needs --round")
    if name not in ROUND_STAGES and arguments.round is not None:
        raise InputError(f"{name} takes no --round")
    if name != "rollout" and arguments.worker > 1:
        raise InputError("only rollout takes --worker")


def _parse_outputs(entries: Sequence[str], known_outputs: Collection[str]) -> dict[str, Path]:
    files = {}
    for entry in entries:
        name, _, file = entry.partition("=")
        if name not in known_outputs or not Path(file).name:
            raise InputError(f"--output {name}: write NAME=FILE, with one of {', '.join(known_outputs)}")
        files[name] = Path(file)
    return files
