"""`lorimer run`."""

from argparse import Namespace

from lorimer.cli.inspect import print_results
from lorimer.config.loading import load_config
from lorimer.core.live_progress import LiveProgress
from lorimer.pipeline.context.run_context import CustomParts
from lorimer.pipeline.drivers.whole_run import run_locally


def run(arguments: Namespace) -> None:
    loaded = load_config(arguments.config, arguments.set)
    if done := run_locally(loaded, arguments.out, arguments.goal, LiveProgress(), CustomParts()):
        print_results(done)
