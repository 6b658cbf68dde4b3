"""`lorimer tasks import` turns a git history, a data set or JSON Lines into Harbor tasks."""

from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.cli.arguments import (
    Commands,
    FlagContainer,
    add_command,
    add_json_flag,
    add_set_flag,
    create_progress,
    get_flag_names,
    parse_positive_count,
)
from lorimer.core.errors import InputError
from lorimer.core.terminal import escape_unprintable, print_json
from lorimer.core.wording import format_count

if TYPE_CHECKING:
    from lorimer.tasks.importers.importing import ImportResult

_KINDS = ("git", "swe", "terminal-bench", "humaneval", "apps", "livecodebench", "harbor", "jsonl")
_GIT_ONLY = (
    "test_command",
    "junit",
    "image",
    "setup_command",
    "package",
    "test_files",
    "test_seconds",
    "set",
)


def register(commands: Commands) -> None:
    summary = "turn a git history, a data set or your JSON Lines into tasks"
    command = add_command(commands, "import", import_, summary)
    command.add_argument("kind", choices=_KINDS, metavar="KIND", help="one of %(choices)s")
    command.add_argument(
        "source", metavar="SOURCE", help="a file, or a folder of them; for git, a repository's folder or URL"
    )
    command.add_argument("--out", required=True, type=Path, metavar="DIR")
    command.add_argument(
        "--most", type=parse_positive_count, metavar="N", help="stop when N tasks have been made"
    )
    command.add_argument("--benchmark", action="store_true", help="keep these tasks out of training")
    add_json_flag(command)
    _add_git_flags(command.add_argument_group("for git"))


def _add_git_flags(group: FlagContainer) -> None:
    group.add_argument(
        "--test-command",
        metavar="CMD",
        help="runs the tests from the repository's top; unless it is pytest, it writes JUnit XML to {junit}",
    )
    group.add_argument(
        "--junit", metavar="GLOB", help="where the command writes JUnit XML, if not to {junit}"
    )
    group.add_argument("--image", help="a container image with what the tests need")
    group.add_argument("--setup-command", metavar="CMD", help="installs what the tests need, in a container")
    group.add_argument(
        "--package",
        action="append",
        default=[],
        metavar="NAME",
        help="without a container: a package of your Python environment that the tests need; repeatable",
    )
    group.add_argument(
        "--test-files",
        action="append",
        default=[],
        metavar="GLOB",
        help="files that are tests, besides those with the usual names; repeatable",
    )
    group.add_argument(
        "--test-seconds",
        type=parse_positive_count,
        metavar="N",
        help="the longest that the tests take (default: 600)",
    )
    add_set_flag(group, "writer.url=http://host:8000/v1")


def import_(arguments: Namespace) -> int:
    from lorimer.api.tasks.folders import check_output_folder

    check_output_folder(arguments.out)
    if arguments.kind == "git":
        _print_result(_import_history(arguments), arguments)
        return 0  # Most commits are expected to make no task, so a refusal is no failure here.

    result = _import_data_set(arguments)
    _print_result(result, arguments)
    return 1 if result.refused or result.unknown_keys else 0


def _import_history(arguments: Namespace) -> "ImportResult":
    from lorimer.api.settings import build_settings
    from lorimer.api.tasks.mining import RepositoryTests, mine_repository
    from lorimer.sandbox.local import find_container_program

    if not (arguments.test_command or "").strip():
        raise InputError("say how the repository's tests are run, like --test-command pytest")
    if arguments.benchmark:
        raise InputError("--benchmark is for published data sets, and not for `lorimer tasks import git`")
    config = build_settings(arguments.set, get_flag_names("tasks import git"), ["writer", "sandbox"])

    tests = RepositoryTests(
        command=arguments.test_command,
        junit=arguments.junit,
        files=arguments.test_files,
        max_seconds=arguments.test_seconds,
        packages=arguments.package,
        image=arguments.image,
        setup_command=arguments.setup_command,
    )
    if tests.needs_container and tests.packages:
        raise InputError("--package is for the host's programs; in a container, use --setup-command")
    if tests.needs_container and find_container_program(config.sandbox) is None:
        raise InputError("--image and --setup-command need a container: install Podman or Docker")
    return mine_repository(arguments.source, tests, arguments.out, arguments.most, config, create_progress())


def _import_data_set(arguments: Namespace) -> "ImportResult":
    from lorimer.store.locations import is_remote
    from lorimer.tasks.importers.importing import import_tasks
    from lorimer.tasks.sources.seeds import open_task_folder

    for name in _GIT_ONLY:
        if getattr(arguments, name):
            raise InputError(f"--{name.replace('_', '-')} is only for `lorimer tasks import git`")

    source = arguments.source
    local_copy = open_task_folder(source) if is_remote(source) else nullcontext(Path(source))
    with local_copy as path:
        return import_tasks(arguments.kind, path, arguments.out, arguments.most, arguments.benchmark)


def _print_result(result: "ImportResult", arguments: Namespace) -> None:
    if arguments.json:
        refused = [task.model_dump() for task in result.refused]
        print_json({"imported": result.imported, "refused": refused, "unknown_keys": result.unknown_keys})
        return

    for task in result.refused:
        print(escape_unprintable(f"refused {task.name}: {'; '.join(task.problems)}"))
    for message in result.unknown_keys:
        print(escape_unprintable(message))
    print(f"{format_count(len(result.imported), 'task')} in {arguments.out}, {len(result.refused)} refused")
