"""`lorimer tasks check` says what a run would make of some tasks: which pass the gate, and how they split."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from lorimer.api.tasks.checking import TaskCheck
    from lorimer.config.whole import Config
    from lorimer.core.progress import Progress
    from lorimer.synthesis.gate.check import GateResult

_SECTIONS = ("sandbox", "evaluation", "episode", "harness", "train", "seed", "rows", "reward")
_MAX_NAMES_SHOWN = 10
_MAX_OUTPUT_LINES = 15


def register(commands: Commands) -> None:
    command = add_command(commands, "check", check, "say what a run would make of some tasks")
    command.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="folders, or JSON Lines, CSV or Parquet, here, in S3 or in git (default: the config's)",
    )
    command.add_argument("--config", type=Path, help="a run's config, whose model and settings to check with")
    command.add_argument(
        "--model", help="a folder or a Hugging Face name, whose context the prompts must fit"
    )
    add_set_flag(command, "sandbox.memory_mb=4096")
    add_json_flag(command)


def check(arguments: Namespace) -> int:
    from lorimer.api.tasks.checking import check_tasks_for_run

    config = _load_config(arguments)
    progress = create_progress()
    has_model = bool(arguments.model or arguments.config)
    result = check_tasks_for_run(arguments.paths or [config.tasks], config, progress, check_lengths=has_model)

    _describe_split(result, progress)
    selection = result.selection
    if arguments.json:
        print_json(
            {
                "tasks": [task.model_dump() for task in result.results],
                "split": {
                    "train": selection.train,
                    "held_out": selection.held_out,
                    "benchmarks": selection.reserved,
                },
                "run_problem": result.run_problem,
            }
        )
    else:
        _print_results(result.results)

    # Without a config, having too few tasks is no failure: they may well be a few of many.
    run_would_stop = result.run_problem and arguments.config
    return 1 if selection.skipped or result.unknown_keys or run_would_stop else 0


def _load_config(arguments: Namespace) -> "Config":
    from lorimer.api.settings import build_settings
    from lorimer.config.loading import load_config
    from lorimer.tasks.builtin.settings import BUILTIN

    names = get_flag_names("tasks check")
    if not arguments.config:
        if not arguments.paths:
            raise InputError("give the PATH of the tasks, or a --config that names them")
        return build_settings(arguments.set, names, _SECTIONS, {"tasks": arguments.paths[0]}, arguments.model)

    overrides = list(arguments.set)
    if arguments.model:
        overrides.append(f"model={arguments.model}")
    if arguments.paths and arguments.paths[0]:
        overrides.append(f"tasks={arguments.paths[0]}")
    config = load_config(arguments.config, overrides, names.settings).config
    if config.tasks == BUILTIN and not arguments.paths:
        raise InputError(f"{arguments.config} names no tasks of your own; give their PATH too")
    return config


def _describe_split(result: "TaskCheck", progress: "Progress") -> None:
    selection = result.selection
    progress.say(f"tasks: {selection.sizes}")
    if selection.benchmark_notice:
        progress.say(selection.benchmark_notice)
    if selection.held_out:
        names = ", ".join(selection.held_out[:_MAX_NAMES_SHOWN])
        unlisted = len(selection.held_out) - _MAX_NAMES_SHOWN
        if unlisted > 0:
            names += f" and {unlisted} more, which --json lists"
        progress.say(f"held out: {names}")

    for message in result.unknown_keys:
        progress.warn(message)
    if result.run_problem:
        progress.warn(f"a run would stop: {result.run_problem}")


def _print_results(results: Sequence["GateResult"]) -> None:
    failed = [result for result in results if not result.ok]
    for result in failed:
        print(escape_unprintable(f"{result.task}: {'; '.join(result.problems)}"))
        tests_output = result.output.partition("\ntests:\n")[2]
        for line in tests_output.strip().splitlines()[-_MAX_OUTPUT_LINES:]:
            print(escape_unprintable(f"    {line}"))
    print(f"{len(results) - len(failed)} of {format_count(len(results), 'task')} ok")
