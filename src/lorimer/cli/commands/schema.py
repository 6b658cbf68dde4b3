"""`lorimer schema` prints the config's JSON Schema, with which an editor can check and complete a config."""

from argparse import Namespace

from lorimer.cli.arguments import Commands, add_command


def register(commands: Commands) -> None:
    add_command(commands, "schema", schema, "print the config's JSON Schema, for editors")


def schema(arguments: Namespace) -> None:
    from lorimer.config.schema import format_json_schema

    print(format_json_schema(), end="")
