"""This module gives the user of `lorimer run` the command that continues a run with other settings."""

import re
import shlex
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from lorimer.core.errors import ChangedSettings, LorimerError
from lorimer.runs.run import Run
from lorimer.store.locations import is_remote, make_absolute, open_store


@contextmanager
def suggest_continuing(arguments: Namespace) -> Iterator[None]:
    """Add that command as a note to Ctrl-C, and to a refusal to resume with changed settings."""
    try:
        yield
    except ChangedSettings as error:
        error.add_note(f"This command does that:\n    {_build_command(arguments)}")
        raise
    except KeyboardInterrupt as interrupt:
        with suppress(LorimerError, OSError):  # there may be no run yet
            run = Run(open_store(arguments.out))
            if run.file.goal == "train" and not run.config.series and run.ledger.is_done(run.graph.tasks):
                advice = "To go on with other settings, edit the config or add --set KEY=VALUE to this:"
                interrupt.add_note(f"{advice}\n    {_build_command(arguments)}")
        raise


def _build_command(arguments: Namespace) -> str:
    # A relative name such as "." cannot take a number.
    out = arguments.out.rstrip("/")
    earlier = make_absolute(out) if out.endswith(".") else out
    settings = [setting for setting in arguments.set if setting.partition("=")[0].strip() != "continue_from"]

    words = ["lorimer", "run", str(arguments.config), "--out", _choose_next_location(earlier)]
    for setting in [*settings, f"continue_from={earlier}"]:
        words += ["--set", setting]
    return shlex.join(words)


def _choose_next_location(earlier: str) -> str:
    """Return the first free one of RUN-part-2, RUN-part-3 and so on."""
    stem = re.sub(r"-part-\d+$", "", earlier)
    if is_remote(stem) and stem.count("/") == 2:  # the run is a whole bucket
        stem += "/run"
    candidates = (f"{stem}-part-{number}" for number in count(2))
    return next(location for location in candidates if not open_store(location).names())
