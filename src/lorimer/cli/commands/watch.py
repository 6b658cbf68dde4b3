"""`lorimer watch` serves a live page of a run on this machine."""

from argparse import Namespace
from functools import partial

from lorimer.cli.arguments import Commands, add_command, parse_port

# The port is fixed, so that a link to a view still works after the command is restarted.
_DEFAULT_PORT = 7677


def register(commands: Commands) -> None:
    command = add_command(commands, "watch", watch, "show a run's curves and episodes live, in a browser")
    command.add_argument("run", metavar="RUN", help="the --out of a run or an evaluation")
    command.add_argument(
        "--port",
        type=parse_port,
        default=_DEFAULT_PORT,
        metavar="P",
        help=f"0 takes any free one (default: {_DEFAULT_PORT})",
    )


def watch(arguments: Namespace) -> None:
    from lorimer.core.scratch import use_scratch_folder

    use_scratch_folder()

    from lorimer.api.servers.watch import watch_run

    watch_run(arguments.run, arguments.port, "--port", partial(print, flush=True))
