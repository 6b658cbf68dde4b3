"""`lorimer export`."""

import tempfile
from argparse import Namespace
from itertools import chain
from pathlib import Path

from lorimer.cli.arguments import EPISODE_KINDS
from lorimer.errors import InputError
from lorimer.export.atif import write_atif
from lorimer.export.episodes import entries
from lorimer.export.parquet import write_parquet
from lorimer.runs.run import Run
from lorimer.store.locations import open_store


def export(arguments: Namespace) -> None:
    run, out = Run(open_store(arguments.run)), Path(arguments.out).resolve()
    is_atif = arguments.format == "atif"
    if out.exists() and not (is_atif and out.is_dir() and not any(out.iterdir())):
        raise InputError(f"--out {arguments.out} exists; name a new {'folder' if is_atif else 'file'}")
    found = entries(run, arguments.kind or EPISODE_KINDS, arguments.passed)
    first = next(found, None)
    if first is None:
        raise InputError(f"{run.store.locate()} holds no such episodes")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".lorimer-", dir=out.parent) as scratch:
        whole = Path(scratch, "export")
        (write_atif if is_atif else write_parquet)(chain([first], found), run.config.model, whole)
        whole.replace(out)
    print(arguments.out)
