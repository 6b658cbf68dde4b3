"""The rows of a published file, one at a time: some of these files are several gigabytes."""

import codecs
import gzip
import json
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lorimer.errors import InputError, first_line
from lorimer.tasks.importers.problem import Entry, Importable

Row = dict[str, Any]

_ENDINGS = (".jsonl", ".jsonl.gz", ".parquet")


def row_files(source: Path) -> list[Path]:
    return (
        sorted(path for path in source.rglob("*") if path.name.endswith(_ENDINGS))
        if source.is_dir()
        else [source]
    )


def entries_of(
    source: Path, name_of: Callable[[Row, Path], str], read: Callable[[Row], Importable]
) -> Iterator[Entry]:
    if not source.exists():
        raise InputError(f"there is no {source}")
    for file in row_files(source):
        try:
            for number, row in enumerate(_rows(file), 1):
                yield _entry(row, file, number, name_of, read)
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise InputError(f"{file} cannot be read to its end: {first_line(error)}") from error


def _entry(
    row: Row | str,
    file: Path,
    number: int,
    name_of: Callable[[Row, Path], str],
    read: Callable[[Row], Importable],
) -> Entry:
    try:
        values = json.loads(row) if isinstance(row, str) else row
        return name_of(values, file), partial(read, values)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        return f"{file.name}, row {number}", partial(_raise, error)


def _raise(error: Exception) -> Importable:
    raise error


def _rows(file: Path) -> Iterator[Row | str]:
    """By content, since a browser may unpack a download and keep its name."""
    with file.open("rb") as stream:
        start = stream.read(4)
    if start == b"PAR1":
        import pyarrow.parquet

        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(16):
            yield from batch.to_pylist()
        return
    encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    with (
        gzip.open(file, "rt", encoding=encoding)
        if start[:2] == b"\x1f\x8b"
        else file.open(encoding=encoding) as lines
    ):
        yield from (line for line in lines if line.strip())
