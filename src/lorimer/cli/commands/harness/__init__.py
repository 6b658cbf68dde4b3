"""`lorimer harness` chooses, shows and checks harnesses. Each of its subcommands has a module here."""

from lorimer.cli.arguments import Commands, add_group
from lorimer.cli.commands.harness import check, select, show


def register(commands: Commands) -> None:
    subcommands = add_group(commands, "harness", "choose harnesses, look at one, or check a recipe")
    for module in (select, show, check):
        module.register(subcommands)
