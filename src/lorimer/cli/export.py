"""`lorimer export`."""

import tempfile
from argparse import Namespace
from itertools import chain
from pathlib import Path

from lorimer.cli.arguments import EPISODE_KINDS
from lorimer.core.errors import InputError
from lorimer.core.redaction import redact
from lorimer.export.atif import write_atif
from lorimer.export.episodes import entries, stored_batches
from lorimer.export.parquet import write_parquet
from lorimer.store.locations import check_writable, open_store


def export(arguments: Namespace) -> None:
    store = open_store(arguments.run)
    out = Path(arguments.out).resolve()
    _check_free(out, arguments)
    check_writable(out.parent)
    model, batches = stored_batches(store)
    found = entries(store, batches, arguments.kind or EPISODE_KINDS, arguments.passed)
    first = next(found, None)
    if first is None:
        raise InputError(f"{store.locate()} holds no such episodes")
    write = write_atif if arguments.format == "atif" else write_parquet
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".lorimer-", dir=out.parent) as scratch:
        whole = Path(scratch, "export")
        write(chain([first], found), redact(model), whole)
        _check_free(out, arguments)  # a long export gives others time to write there
        whole.replace(out)
    print(arguments.out)


def _check_free(out: Path, arguments: Namespace) -> None:
    is_atif = arguments.format == "atif"
    if out.exists() and not (is_atif and out.is_dir() and not any(out.iterdir())):
        raise InputError(f"--out {arguments.out} exists; name a new {'folder' if is_atif else 'file'}")
