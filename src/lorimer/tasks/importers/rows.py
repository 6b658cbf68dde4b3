"""This module reads JSON Lines and Parquet one row at a time, since some files are several gigabytes."""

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
from lorimer.tasks.importers.base import Importable, ImportEntry
from lorimer.tasks.importers.parquet import iter_parquet_rows

Row = dict[str, Any]

_SUFFIXES = (".jsonl", ".jsonl.gz", ".parquet")
_CHUNK_BYTES = 1 << 16
_PARQUET_MAGIC = b"PAR1"
_GZIP_MAGIC = b"\x1f\x8b"


def list_row_entries(
    source: Path,
    name_row: Callable[[Row, Path], str],
    read_row: Callable[[Row], Importable],
    max_row_bytes: int = input_limits.ROW_BYTES,
) -> Iterator[ImportEntry]:
    """Yield an entry for each row of a file, or of a folder of files. Null values count as missing.

    A row that cannot be parsed or named gets an entry too, which raises the error when it is read.
    """
    for file, number, row in numbered_rows(source, max_row_bytes):
        entry: ImportEntry
        try:
            parsed = parse_line(row) if isinstance(row, str) else row
            values = {key: value for key, value in parsed.items() if value is not None}
            entry = (name_row(values, file), partial(read_row, values))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            entry = (f"{file.name}, row {number}", partial(_raise, error))
        yield entry


def numbered_rows(source: Path, max_row_bytes: int) -> Iterator[tuple[Path, int, Row | str]]:
    """Yield each row with its file and number. A line of JSON is yielded as text.

    Blank lines are skipped but counted, so that the numbers match an editor's.
    """
    if not source.exists():
        raise InputError(f"there is no {source}")

    for file in _list_row_files(source):
        try:
            for number, row in enumerate(_read_rows(file, max_row_bytes), 1):
                if number > input_limits.COUNT:
                    raise InputError(f"{file} has over {input_limits.COUNT:,} rows")
                if not (isinstance(row, str) and row.isspace()):
                    yield file, number, row
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise InputError(f"{file} cannot be read to its end: {first_line(error)}") from error


def _list_row_files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    return sorted(path for path in walk(source, input_limits.COUNT) if path.name.lower().endswith(_SUFFIXES))


def parse_line(line: str) -> Row:
    """Return the object on a line of JSON Lines, or raise ValueError with the likely mistake."""
    if line.lstrip().startswith("["):
        raise ValueError("it starts a JSON array; JSON Lines has one object on each line")
    try:
        row = json.loads(line, object_pairs_hook=reject_duplicate_keys)
    except RecursionError as error:
        raise ValueError("its JSON is nested too deeply") from error
    except json.JSONDecodeError as error:
        bad_character = line[error.pos : error.pos + 1]
        advice = hint_at_look_alike(bad_character) or "; each line should be one whole object"
        syntax_problem = f"not valid JSON at column {error.pos + 1}: {error.msg}{advice}"
        raise ValueError(diagnose_non_plain_text(line) or syntax_problem) from error
    if not isinstance(row, dict):
        raise ValueError("it is not a JSON object")
    return row


def _raise(error: Exception) -> Importable:
    raise error


def _read_rows(file: Path, max_row_bytes: int) -> Iterator[Row | str]:
    """Yield a file's rows. Its content decides its format, since a browser may unzip it and keep its name."""
    size = check_file(file)
    with file.open("rb") as stream:
        magic = stream.read(4)
    if magic == _PARQUET_MAGIC:
        yield from iter_parquet_rows(file, max_row_bytes)
        return

    # A small file may well be repetitive, so it may exceed the ratio.
    remaining_bytes = max(size * input_limits.GZIP_RATIO, input_limits.TEXT_BYTES)
    with gzip.open(file) if magic.startswith(_GZIP_MAGIC) else file.open("rb") as data:
        chunks = iter(partial(data.read, _CHUNK_BYTES), b"")
        for line in _decode_lines(chunks, file, min(max_row_bytes, remaining_bytes)):
            remaining_bytes -= len(line)
            if remaining_bytes < 0:
                raise InputError(
                    f"{file} unpacks to over {input_limits.GZIP_RATIO} times its size; "
                    "if that is right, unpack it first"
                )
            yield line


def _decode_lines(chunks: Iterator[bytes], file: Path, max_length: int) -> Iterator[str]:
    """Yield the lines of a text, decoded as `read_text` would, without holding all of it in memory."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number = 1
    line = io.StringIO()
    try:
        for text in webencodings.iter_decode(chunks, webencodings.UTF8, "strict")[0]:
            for piece in io.StringIO(newlines.decode(text)):
                line.write(piece)
                if line.tell() > max_length:
                    raise InputError(f"{file} has a line of over {format_bytes(max_length)}")
                if piece.endswith("\n"):
                    yield line.getvalue()
                    number += 1
                    line = io.StringIO()
    except UnicodeDecodeError as error:
        bad_line = number + error.object.count(b"\n", 0, error.start)
        raise make_encoding_error(file, error, bad_line) from error
    if line.tell():
        yield line.getvalue()
