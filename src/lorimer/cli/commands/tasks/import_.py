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
    parse_count,
    parse_positive_count,
)
from lorimer.core.errors import InputError
from lorimer.core.terminal import escape_unprintable, print_json
from lorimer.core.wording import format_count

if TYPE_CHECKING:
    from lorimer.tasks.importers.importing import ImportResult

_KINDS = ("git", "swe", "terminal-bench", "humaneval", "apps", "livecodebench", "harbor", "jsonl", "miniwob")
_GIT_ONLY = (
    "test_command",
    "junit",
    "image",
    "setup_command",
    "package",
    "test_files",
    "test_seconds",
)
_MINIWOB_ONLY = ("page", "seeds", "first_seed")
_DEFAULT_SEEDS = 10


def register(commands: Commands) -> None:
    summary = "turn a git history, a data set or your JSON Lines into tasks"
    command = add_command(commands, "import", import_, summary)
    command.add_argument("kind", choices=_KINDS, metavar="KIND", help="one of %(choices)s")
    source = command.add_argument(
        "source",
        metavar="SOURCE",
        help="a file, or a folder of them; for git, a repository's folder or URL; "
        "for miniwob, its wheel or folder (default: the installed package)",
    )
    source.required = False  # With nargs="?", it could not follow a flag.
    command.add_argument("--out", required=True, type=Path, metavar="DIR")
    command.add_argument(
        "--most", type=parse_positive_count, metavar="N", help="stop when N tasks have been made"
    )
    command.add_argument("--benchmark", action="store_true", help="keep these tasks out of training")
    add_json_flag(command)
    _add_git_flags(command.add_argument_group("for git"))
    _add_miniwob_flags(command.add_argument_group("for miniwob"))
    add_set_flag(command.add_argument_group("for git and miniwob"), "writer.url=http://host:8000/v1")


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


def _add_miniwob_flags(group: FlagContainer) -> None:
    group.add_argument(
        "--page",
        action="append",
        metavar="NAME",
        help="a page, a family or a pattern such as 'click-*'; repeatable (default: the pages with oracles)",
    )
    group.add_argument(
        "--seeds",
        type=parse_positive_count,
        metavar="N",
        help=f"how many seeds of each page to try (default: {_DEFAULT_SEEDS})",
    )
    group.add_argument("--first-seed", type=parse_count, metavar="N", help="the first of those (default: 0)")


def import_(arguments: Namespace) -> int:
    from lorimer.api.tasks.folders import check_output_folder

    _check_flags_fit_kind(arguments)
    check_output_folder(arguments.out)
    if arguments.kind == "miniwob":
        _print_result(_import_miniwob(arguments), arguments)
        return 0  # Some seeds are expected to repeat a page.
    if arguments.kind == "git":
        _print_result(_import_history(arguments), arguments)
        return 0  # Most commits are expected to make no task, so a refusal is no failure here.

    result = _import_data_set(arguments)
    _print_result(result, arguments)
    return 1 if result.refused or result.unknown_keys else 0


def _check_flags_fit_kind(arguments: Namespace) -> None:
    if arguments.source is None and arguments.kind != "miniwob":
        raise InputError(f"name the SOURCE, like `lorimer tasks import {arguments.kind} SOURCE --out DIR`")
    if arguments.set and arguments.kind not in ("git", "miniwob"):
        raise InputError("--set is only for `lorimer tasks import git` and `lorimer tasks import miniwob`")
    for kind, names in (("git", _GIT_ONLY), ("miniwob", _MINIWOB_ONLY)):
        for name in names:
            if arguments.kind != kind and getattr(arguments, name) not in (None, []):
                raise InputError(f"--{name.replace('_', '-')} is only for `lorimer tasks import {kind}`")


def _import_miniwob(arguments: Namespace) -> "ImportResult":
    from lorimer.api.settings import build_settings
    from lorimer.api.tasks.miniwob import PageSelection, import_miniwob

    config = build_settings(arguments.set, get_flag_names("tasks import miniwob"), ["sandbox"])
    pages = [name for names in arguments.page or () for name in names.replace(",", " ").split()]
    first_seed = arguments.first_seed or 0
    seeds = range(first_seed, first_seed + (arguments.seeds or _DEFAULT_SEEDS))
    source = Path(arguments.source) if arguments.source else None
    selection = PageSelection(pages, seeds, arguments.most)
    return import_miniwob(source, selection, arguments.out, arguments.benchmark, config.sandbox)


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
