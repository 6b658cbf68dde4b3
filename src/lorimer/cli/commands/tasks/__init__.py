"""`lorimer tasks` works on tasks outside a run. Each of its subcommands has a module here."""

from lorimer.cli.arguments import Commands, add_group
from lorimer.cli.commands.tasks import check, generate, import_, rewrite


def register(commands: Commands) -> None:
    subcommands = add_group(commands, "tasks", "check, rewrite, generate or import tasks")
    for module in (check, rewrite, generate, import_):
        module.register(subcommands)
