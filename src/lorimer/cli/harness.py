"""`lorimer harness select`."""

from argparse import Namespace

from lorimer.cli.output import print_json
from lorimer.harness.select import select_harnesses
from lorimer.harness.space import HELD_OUT_HARNESSES


def select(arguments: Namespace) -> None:
    selection = {"train": select_harnesses(arguments.size), "held_out": list(HELD_OUT_HARNESSES)}
    if arguments.json:
        print_json(selection)
    else:
        print("\n".join(f"{role}: {' '.join(names)}" for role, names in selection.items()))
