"""This module builds the parser of the whole command line from each command's own module."""

import argparse
from importlib import import_module
from importlib.metadata import version

# These are the modules of `lorimer.cli.commands`, in the order in which `--help` lists them.
_COMMANDS = (
    "init",
    "run",
    "watch",
    "status",
    "report",
    "sync",
    "export",
    "regrade",
    "eval",
    "compare",
    "serve",
    "engine",
    "tasks",
    "curriculum",
    "harness",
    "compile",
    "submit",
    "series",
    "stage",
    "doctor",
    "schema",
    "completion",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lorimer",
        description="Train open models by reinforcement learning to be good agents in any harness.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("lorimer"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        import_module(f"lorimer.cli.commands.{name}").register(commands)
    return parser
