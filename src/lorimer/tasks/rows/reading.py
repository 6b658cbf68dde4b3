"""This module reads a file of rows in any of its formats, and tells rows from lines that are whole tasks."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.tasks.importers.rows import Row, numbered_rows, parse_line
from lorimer.tasks.rows.csv_file import iter_csv_rows
from lorimer.tasks.rows.fields import convert_to_json, get_field

JSONL_SUFFIXES = (".jsonl", ".jsonl.gz")
_CSV_SUFFIXES = (".csv", ".tsv")
_PARQUET_SUFFIX = ".parquet"
FILE_SUFFIXES = (*JSONL_SUFFIXES, *_CSV_SUFFIXES, _PARQUET_SUFFIX)
_MAX_LINES_SAMPLED = 200


def holds_rows(file: Path, prompt_field: str) -> bool:
    """Return whether a file holds rows. JSON Lines may instead hold tasks with an image and a test each."""
    if not file.name.lower().endswith(JSONL_SUFFIXES):
        return True

    lines = []
    for _, _, line in islice(numbered_rows(file, input_limits.TEXT_BYTES), _MAX_LINES_SAMPLED):
        with suppress(ValueError):
            lines.append(parse_line(line) if isinstance(line, str) else line)

    if any(map(_is_whole_task, lines)):
        return False
    if any(get_field(line, prompt_field) is not None for line in lines):
        return True
    # The file is faulty either way, and should get the message for what it was meant to be.
    return not any("image" in line or "test_command" in line for line in lines)


def iter_rows(file: Path, prompt_field: str) -> Iterator[tuple[str, Row]]:
    """Yield each row with its place, such as "line 7". Raise InputError where the file is malformed."""
    if file.name.lower().endswith(_CSV_SUFFIXES):
        for number, cells in iter_csv_rows(file, prompt_field):
            yield f"line {number}", cells
        return

    for _, number, row in numbered_rows(file, input_limits.TEXT_BYTES):
        place = f"line {number}" if isinstance(row, str) else f"row {number}"
        try:
            values = convert_to_json(parse_line(row) if isinstance(row, str) else row)
        except ValueError as error:
            raise InputError(f"{file}, {place}: {error}") from error
        yield place, values


def _is_whole_task(line: Row) -> bool:
    has_test = "test_command" in line or ("test" in line and "instruction" in line)
    return has_test and "image" in line
