"""`lorimer tasks rewrite` makes tasks harder, easier or different, and keeps those that pass the gate."""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from lorimer.cli.arguments import (
    Commands,
    add_command,
    add_json_flag,
    add_set_flag,
    create_progress,
    get_flag_names,
)
from lorimer.core.errors import InputError
from lorimer.core.terminal import escape_unprintable, print_json
from lorimer.core.wording import format_count
from lorimer.curriculum.actions import Action, Change, Direction

_SECTIONS = ("writer", "sandbox", "episode", "seed")


def register(commands: Commands) -> None:
    command = add_command(commands, "rewrite", rewrite, "make tasks harder, easier or different")
    command.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="tasks, or folders of them")
    command.add_argument("--action", required=True, choices=get_args(Change))
    command.add_argument("--direction", choices=get_args(Direction), default="in_depth")
    command.add_argument("--out", required=True, type=Path, metavar="DIR")
    command.add_argument("--model", help="a folder or a Hugging Face name, to write with")
    add_set_flag(command, "writer.url=http://host:8000/v1")
    add_json_flag(command)


def rewrite(arguments: Namespace) -> int:
    from lorimer.api.settings import build_settings
    from lorimer.api.tasks.folders import check_output_folder
    from lorimer.api.tasks.rewriting import rewrite_task_folders

    check_output_folder(arguments.out)
    names = get_flag_names("tasks rewrite")
    defaults = {} if arguments.model is None else {"writer": {"policy": True}}
    config = build_settings(arguments.set, names, _SECTIONS, defaults, arguments.model)
    if config.writer.policy and not arguments.model:
        raise InputError("writer.policy needs --model")

    action = Action(arguments.action, arguments.direction)
    rewrites, usage = rewrite_task_folders(
        arguments.paths, action, arguments.out, config, names, create_progress()
    )
    accepted = sum(bool(result.child) for result in rewrites)

    if arguments.json:
        print_json({"tasks": [asdict(result) for result in rewrites], "spending": usage.model_dump()})
    else:
        for result in rewrites:
            outcome = (
                f"{result.child} ({result.technique})" if result.child else "; then ".join(result.failures)
            )
            print(escape_unprintable(f"{result.task}: {outcome}"))
        print(f"{accepted} of {format_count(len(rewrites), 'task')} rewritten into {arguments.out}")
        if usage.calls:
            print(f"the writer took {usage.summary(accepted)}")
    return 0 if accepted == len(rewrites) else 1
