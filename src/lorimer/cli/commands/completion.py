"""`lorimer completion` prints a script with which a shell completes commands, flags and paths."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lorimer.cli.arguments import Commands, add_command
from lorimer.cli.parser import build_parser

# These arguments are text, but often a path. --harness is left out: after a flag that takes many values,
# shtab would offer files in place of the next flag.
_PATH_LIKE_ARGUMENTS = {"model", "models", "out", "recipe", "run", "series", "space", "tasks"}


def register(commands: Commands) -> None:
    command = add_command(commands, "completion", completion, "print a shell's completion script")
    command.add_argument("shell", choices=["bash", "zsh", "tcsh"])


def completion(arguments: Namespace) -> None:
    import shtab

    parser = build_parser()
    _mark_path_arguments(parser, shtab.FILE)
    print(shtab.complete(parser, arguments.shell))


def _mark_path_arguments(parser: ArgumentParser, completer: object) -> None:
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for subcommand in action.choices.values():
                _mark_path_arguments(subcommand, completer)
        elif action.type is Path or (action.dest in _PATH_LIKE_ARGUMENTS and not action.choices):
            action.complete = completer  # type: ignore[attr-defined]
