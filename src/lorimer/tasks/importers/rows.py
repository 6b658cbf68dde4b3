"""The rows of a published file, one at a time: some of these files are several gigabytes."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import webencodings

from lorimer.core import input_limits
from lorimer.core.errors import InputError, first_line
from lorimer.core.text import (
    check_file,
    diagnose_non_plain_text,
    hint_at_look_alike,
    make_encoding_error,
    reject_duplicate_keys,
)
from lorimer.core.wording import format_bytes
from lorimer.tasks.files.listing import walk
from lorimer.tasks.importers.parquet import parquet_rows
from lorimer.tasks.importers.problem import Entry, Importable

Row = dict[str, Any]

_ENDINGS = (".jsonl", ".jsonl.gz", ".parquet")
_CHUNK_BYTES = 1 << 16


def row_files(source: Path) -> list[Path]:
    return (
        sorted(path for path in walk(source, input_limits.COUNT) if path.name.lower().endswith(_ENDINGS))
        if source.is_dir()
        else [source]
    )


def entries_of(
    source: Path,
    name_of: Callable[[Row, Path], str],
    read: Callable[[Row], Importable],
    longest: int = input_limits.ROW_BYTES,
) -> Iterator[Entry]:
    for file, number, row in numbered_rows(source, longest):
        yield _entry(row, file, number, name_of, read)


def numbered_rows(source: Path, longest: int) -> Iterator[tuple[Path, int, Row | str]]:
    """A blank line is skipped but counted, so that the numbers are an editor's."""
    if not source.exists():
        raise InputError(f"there is no {source}")
    for file in row_files(source):
        try:
            for number, row in enumerate(_rows(file, longest), 1):
                if number > input_limits.COUNT:
                    raise InputError(f"{file} has over {input_limits.COUNT:,} rows")
                if not (isinstance(row, str) and row.isspace()):
                    yield file, number, row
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
        given = _parsed(row) if isinstance(row, str) else row
        values = {key: value for key, value in given.items() if value is not None}
        return name_of(values, file), partial(read, values)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        return f"{file.name}, row {number}", partial(_raise, error)


def _parsed(line: str) -> Row:
    if line.lstrip().startswith("["):
        raise ValueError("it starts a JSON array; JSON Lines has one object on each line")
    try:
        row = json.loads(line, object_pairs_hook=reject_duplicate_keys)
    except RecursionError as error:
        raise ValueError("its JSON is nested too deeply") from error
    except json.JSONDecodeError as error:
        advice = (
            hint_at_look_alike(line[error.pos : error.pos + 1]) or "; each line should be one whole object"
        )
        cause = (
            diagnose_non_plain_text(line) or f"not valid JSON at column {error.pos + 1}: {error.msg}{advice}"
        )
        raise ValueError(cause) from error
    if not isinstance(row, dict):
        raise ValueError("it is not a JSON object")
    return row


def _raise(error: Exception) -> Importable:
    raise error


def _rows(file: Path, longest: int) -> Iterator[Row | str]:
    """Tell the format by the content, since a browser may unpack a download and keep its name."""
    size = check_file(file)
    with file.open("rb") as stream:
        start = stream.read(4)
    if start == b"PAR1":
        yield from parquet_rows(file, longest)
        return
    # A small file may well be repetitive.
    room = max(size * input_limits.GZIP_RATIO, input_limits.TEXT_BYTES)
    with gzip.open(file) if start.startswith(b"\x1f\x8b") else file.open("rb") as data:
        for line in _lines(iter(partial(data.read, _CHUNK_BYTES), b""), file, min(longest, room)):
            room -= len(line)
            if room < 0:
                raise InputError(
                    f"{file} unpacks to over {input_limits.GZIP_RATIO} times its size; "
                    "if that is right, unpack it first"
                )
            yield line


def _lines(chunks: Iterator[bytes], file: Path, longest: int) -> Iterator[str]:
    """Yield the lines of a text, as `decode_strictly` would give them, without holding all of it."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number = 1
    line = io.StringIO()
    try:
        for text in webencodings.iter_decode(chunks, webencodings.UTF8, "strict")[0]:
            for piece in io.StringIO(newlines.decode(text)):
                line.write(piece)
                if line.tell() > longest:
                    raise InputError(f"{file} has a line of over {format_bytes(longest)}")
                if piece.endswith("\n"):
                    yield line.getvalue()
                    number += 1
                    line = io.StringIO()
    except UnicodeDecodeError as error:
        raise make_encoding_error(file, error, number + error.object.count(b"\n", 0, error.start)) from error
    if line.tell():
        yield line.getvalue()
