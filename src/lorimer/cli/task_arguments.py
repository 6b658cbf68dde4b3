"""The commands and flags of `lorimer tasks`."""

import argparse
from pathlib import Path
from typing import Any, get_args

from lorimer.cli.argument_parts import (
    add_command,
    add_json,
    add_overrides,
    positive_number,
)
from lorimer.curriculum.actions import Change, Direction
from lorimer.tasks.builtin.families import FAMILIES


def add_task_commands(commands: Any) -> None:
    check = add_command(commands, "check", "task_check:check", "say what a run would make of some tasks")
    check.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="folders or JSON Lines, here, in S3 or in git (default: the config's)",
    )
    check.add_argument("--config", type=Path, help="a run's config, whose model and settings to check with")
    check.add_argument("--model", help="a folder or a Hugging Face name, whose context the prompts must fit")
    add_overrides(check, "sandbox.memory_mb=4096")
    add_json(check)
    rewrite = add_command(commands, "rewrite", "rewriting:rewrite", "make tasks harder, easier or different")
    rewrite.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="tasks, or folders of them")
    rewrite.add_argument("--action", required=True, choices=get_args(Change))
    rewrite.add_argument("--direction", choices=get_args(Direction), default="in_depth")
    rewrite.add_argument("--out", required=True, type=Path, metavar="DIR")
    rewrite.add_argument(
        "--model", default=argparse.SUPPRESS, help="a folder or a Hugging Face name, to write with"
    )
    add_overrides(rewrite, "writer.url=http://host:8000/v1")
    add_json(rewrite)
    generate = add_command(commands, "generate", "tasks:generate", "write built-in tasks as Harbor folders")
    generate.add_argument("--count", required=True, type=positive_number, metavar="N")
    generate.add_argument("--out", required=True, type=Path, metavar="DIR")
    generate.add_argument(
        "--family",
        action="append",
        choices=list(FAMILIES),
        metavar="NAME",
        help="one of %(choices)s; repeatable",
    )
    generate.add_argument("--held-out", action="store_true", help="use the content that training never sees")
    generate.add_argument("--seed", type=int, default=0)
    _add_import(commands)


def _add_import(commands: Any) -> None:
    bring = add_command(
        commands,
        "import",
        "importing:bring_in",
        "turn a git history, a data set or your JSON Lines into tasks",
    )
    bring.add_argument(
        "kind",
        choices=["git", "swe", "terminal-bench", "humaneval", "apps", "livecodebench", "harbor", "jsonl"],
        metavar="KIND",
        help="one of %(choices)s",
    )
    bring.add_argument(
        "source", metavar="SOURCE", help="a file, or a folder of them; for git, a repository's folder or URL"
    )
    bring.add_argument("--out", required=True, type=Path, metavar="DIR")
    bring.add_argument("--most", type=positive_number, metavar="N", help="stop when N tasks have been made")
    bring.add_argument("--benchmark", action="store_true", help="keep these tasks out of training")
    add_json(bring)
    git = bring.add_argument_group("for git")
    git.add_argument(
        "--test-command",
        metavar="CMD",
        help="runs the tests from the repository's top; unless it is pytest, it writes JUnit XML to {junit}",
    )
    git.add_argument("--junit", metavar="GLOB", help="where the command writes JUnit XML, if not to {junit}")
    git.add_argument("--image", help="a container image with what the tests need")
    git.add_argument("--setup-command", metavar="CMD", help="installs what the tests need, in a container")
    git.add_argument(
        "--package",
        action="append",
        default=[],
        metavar="NAME",
        help="without a container: a package of your Python environment that the tests need; repeatable",
    )
    git.add_argument(
        "--test-files",
        action="append",
        default=[],
        metavar="GLOB",
        help="files that are tests, besides those with the usual names; repeatable",
    )
    git.add_argument(
        "--test-seconds",
        type=positive_number,
        metavar="N",
        help="the longest that the tests take (default: 600)",
    )
    add_overrides(git, "writer.url=http://host:8000/v1")
