"""This module holds the flags, and the types of value, that several commands share."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from lorimer.api.argument_names import ArgumentNames

if TYPE_CHECKING:
    from lorimer.core.progress import Progress

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
# A flag can be added to a parser or to one of its groups.
FlagContainer: TypeAlias = argparse._ActionsContainer
# A handler returns its exit code, or None for 0.
Handler: TypeAlias = Callable[[argparse.Namespace], int | None]

MODEL_HELP = "a folder, a Hugging Face name, RUN or RUN@CHECKPOINT"
HARNESS_HELP = "a name like S0T1O2C0W1, claude-code or codex:compact, a recipe file, or a Python agent"
_MAX_PORT = 65535


def get_flag_names(command: str) -> ArgumentNames:
    """Return the names by which the API's messages should call this command's flags."""
    return ArgumentNames(
        command=command,
        settings="--set",
        model="--model",
        harnesses="--harness",
        out="--out",
        trust_reward="--trust-reward",
        attempts="--attempts" if command in ("eval", "compare") else None,
        endpoint="--endpoint" if command == "eval" else None,
    )


def create_progress() -> "Progress":
    """Return the display of progress on standard error."""
    from lorimer.core.live_progress import LiveProgress  # This imports rich, which --help does not need.

    return LiveProgress()


def add_group(commands: Commands, name: str, summary: str) -> Commands:
    """Add a command that only has subcommands, like `lorimer tasks`."""
    group = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    return group.add_subparsers(required=True, metavar="COMMAND")


def add_command(
    commands: Commands,
    name: str,
    handler: Handler,
    summary: str,
    is_resumable: Callable[[argparse.Namespace], bool] = lambda arguments: False,
) -> argparse.ArgumentParser:
    """Add a command. `is_resumable` says whether repeating it after Ctrl-C continues its work."""
    command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    command.set_defaults(handler=handler, is_resumable=is_resumable)
    return command


def add_set_flag(command: FlagContainer, example: str = "train.steps=10") -> None:
    command.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help=f"change a setting, like {example}"
    )


def add_space_flag(command: FlagContainer) -> None:
    command.add_argument("--space", metavar="FILE", help="a TOML file with levels and factors of your own")


def add_json_flag(command: FlagContainer) -> None:
    command.add_argument("--json", action="store_true", help="print one JSON document")


def add_trust_reward_flag(command: FlagContainer) -> None:
    command.add_argument(
        "--trust-reward",
        action="store_true",
        help="run the reward function and ask the judge that RUN stored",
    )


def add_address_flags(command: FlagContainer) -> None:
    command.add_argument("--port", required=True, type=parse_port, metavar="P", help="0 takes any free one")
    command.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: loopback)")


def parse_count(text: str, minimum: int = 0) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {minimum}")
    return int(text)


def parse_positive_count(text: str) -> int:
    return parse_count(text, minimum=1)


def parse_port(text: str) -> int:
    port = parse_count(text)
    if port > _MAX_PORT:
        raise argparse.ArgumentTypeError(f"{text} is not a port")
    return port


def parse_http_url(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"{text!r} should be like http://host:8000")
    return text
