"""This module reads the rows of a CSV file, as programs and spreadsheets save it. Every cell stays text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.core.text import diagnose_non_plain_text, read_text

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 50
_SEPARATOR_LINE = re.compile(r"sep=.\n")


class MissingPromptField(InputError):
    """No row of a file has the field that should hold the prompt."""

    def __init__(self, file: Path, prompt_field: str, fields: list[str]) -> None:
        found = ", ".join(field[:40] for field in fields[:12]) or "none"
        super().__init__(
            f"{file} has no field called {prompt_field}; its fields are {found}. "
            "Set rows.prompt_field to the one that the agent is asked"
        )


def iter_csv_rows(file: Path, prompt_field: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row below the header, with the number of the line on which it starts."""
    text = read_text(file, input_limits.WHOLE_FILE_BYTES)
    problem = diagnose_non_plain_text(text)
    if problem:
        raise InputError(f"{file}: {problem}")

    csv.field_size_limit(input_limits.TEXT_BYTES)
    header_line, delimiter, columns = _find_header(file, text, prompt_field)
    repeated = [name for name, count in Counter(columns).items() if name and count > 1]
    if repeated:
        raise InputError(f"{file}, line {header_line}: two columns are called {repeated[0][:80]}")

    body = islice(io.StringIO(text), header_line, None)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise InputError(
                    f"{file}, line {line}: it has more cells than the header; "
                    f"put text that holds {delimiter!r} in double quotes"
                )
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped != columns:  # Files that were joined repeat their header.
                yield line, {name: cell for name, cell in zip_longest(columns, cells, fillvalue="") if name}
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file}, line {line}: a quote is not closed, or is not doubled inside a quoted cell ({error})"
        ) from error


def _find_header(file: Path, text: str, prompt_field: str) -> tuple[int, str, list[str]]:
    """Return the number, the delimiter and the names of the first line that names the prompt's column."""
    lines = list(islice(io.StringIO(text), _MAX_HEADER_LINE))
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            columns = _split_header(line, delimiter)
            if prompt_field.lower() in map(str.lower, columns):
                return number, delimiter, columns

    first_line = next((line for line in lines if line.strip() and not _SEPARATOR_LINE.fullmatch(line)), "")
    likeliest = max((_split_header(first_line, delimiter) for delimiter in _DELIMITERS), key=len)
    raise MissingPromptField(file, prompt_field, likeliest)


def _split_header(line: str, delimiter: str) -> list[str]:
    cells = next(
        csv.reader([line[: input_limits.SETTINGS_BYTES]], delimiter=delimiter, skipinitialspace=True)
    )
    return [cell.strip() for cell in cells]
