"""This module reads the table of pass counts that `lorimer curriculum plan` takes, as CSV or JSON Lines.

Such tables are often exported from spreadsheets, so it accepts titles, totals and grouped digits.
"""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.core.text import diagnose_non_plain_text, hint_at_look_alike, read_text, reject_duplicate_keys
from lorimer.curriculum.skills import parse_skills
from lorimer.tasks.harbor.unknown_keys import find_close_key

_REQUIRED_COLUMNS = ("task", "attempts", "passes")
_OPTIONAL_COLUMNS = ("skills", "cost")
_COLUMNS = (*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS)
_TOTAL_LABELS = ("total", "totals", "grand total", "sum")
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 50
_JSON_START = re.compile(r"\s*(?:(?:#|//).*\n\s*){0,50}[{\[]")
_NON_SPACE = re.compile(r"\S")
# Spreadsheets write whole numbers in many ways: 1,234 and 1 234 are grouped, and 8.0 and 8,00 are 8.
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}(?:[, '\u00a0\u202f]\d{3})+(?:\.0+)?")
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_SCIENTIFIC_NUMBER = re.compile(r"\d(\.\d+)?[eE]\+?\d{1,2}")
_PLAIN_NUMBER = re.compile(r"\+?(\d+)(?:[.,]0*)?")

_NumberedRow = tuple[int, Mapping[str, object]]  # a line number, and the row's values by column


@dataclass(frozen=True)
class SeedRow:
    """A row says how often one task was attempted and passed."""

    task: str
    attempts: int
    passes: int
    skills: tuple[str, ...]
    cost: int  # the cost of rewriting the task


@dataclass(frozen=True)
class _CsvHeader:
    line: int
    delimiter: str
    columns: list[str]


def read_seeds(path: Path) -> list[SeedRow]:
    """Return the rows of a CSV or JSON Lines file, or raise InputError with the line at fault."""
    text = read_text(path)
    problem = diagnose_non_plain_text(text)
    if problem:
        raise InputError(f"{path}: {problem}")

    try:
        seeds = _parse_seeds(text)
    except RecursionError as error:
        raise InputError(f"{path}: its JSON is nested too deeply") from error
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from error
    if not seeds:
        raise InputError(f"{path} lists no task")

    if _is_total_row(seeds[-1], seeds[:-1]):
        seeds.pop()
    return seeds


def _parse_seeds(text: str) -> list[SeedRow]:
    rows = _iter_json_rows(text) if _JSON_START.match(text) else _iter_csv_rows(text)
    seeds: dict[str, SeedRow] = {}
    for line, row in rows:
        try:
            seed = _parse_row({_normalize_label(column): value for column, value in row.items()})
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from error
        if seed.task in seeds:
            raise ValueError(f"line {line}: task {seed.task!r} is listed twice")
        seeds[seed.task] = seed
        if len(seeds) > input_limits.COUNT:
            raise ValueError(f"it lists over {input_limits.COUNT:,} tasks")
    return list(seeds.values())


def _is_total_row(row: SeedRow, rows_above: list[SeedRow]) -> bool:
    """Return whether this is the row of sums that a spreadsheet may end with."""
    if not rows_above or _normalize_label(row.task).rstrip(":") not in _TOTAL_LABELS:
        return False
    return row.attempts == sum(seed.attempts for seed in rows_above)


def _iter_json_rows(text: str) -> Iterator[_NumberedRow]:
    """Yield the rows of a text that holds JSON objects one after another, or an array of them."""
    decoder = json.JSONDecoder(object_pairs_hook=reject_duplicate_keys)
    position = 0
    line = 1
    while next_value := _NON_SPACE.search(text, position):
        start = next_value.start()
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            hint = hint_at_look_alike(text[error.pos : error.pos + 1])
            raise ValueError(f"line {error.lineno}: not valid JSON: {error.msg}{hint}") from error
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from error

        rows = value if isinstance(value, list) else [value]
        for row in rows:
            if not isinstance(row, dict):
                raise ValueError(f"line {line}: expected an object with {', '.join(_REQUIRED_COLUMNS)}")
            yield line, row
        line += text.count("\n", start, position)


def _iter_csv_rows(text: str) -> Iterator[_NumberedRow]:
    """Yield the rows below the header, without blank lines, comments and repeats of the header."""
    header = _find_header(text)
    body = io.StringIO("\n".join(text.split("\n")[header.line :]))
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True)
    line = header.line
    for cells in reader:
        if any(_has_swallowed_row(cell, header.delimiter) for cell in cells):
            raise ValueError(f"line {line + 1}: a quote is not closed")
        line = header.line + reader.line_num

        filled_cells = [cell for cell in cells if cell.strip()]
        is_comment = len(filled_cells) == 1 and filled_cells[0].startswith("#")
        repeats_header = list(map(_normalize_label, cells)) == header.columns
        if not filled_cells or is_comment or repeats_header:
            continue
        if any(cell.strip() for cell in cells[len(header.columns) :]):
            raise ValueError(
                f"line {line}: more cells than the header has; quote text that holds {header.delimiter!r}"
            )
        yield line, dict(zip(header.columns, cells, strict=False))


def _has_swallowed_row(cell: str, delimiter: str) -> bool:
    """Return whether a cell with several lines holds the rows below it, because its quote never closed."""
    later_lines = cell.split("\n")[1:]
    return any(line.count(delimiter) >= len(_REQUIRED_COLUMNS) - 1 for line in later_lines)


def _find_header(text: str) -> _CsvHeader:
    """Return the first line that names the required columns. A spreadsheet may have put a title above it."""
    fewest_missing = set(_REQUIRED_COLUMNS)
    first_lines = text.split("\n", _MAX_HEADER_LINE)[:_MAX_HEADER_LINE]
    for number, line in enumerate(first_lines, 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            columns = list(map(_normalize_label, cells))
            missing = set(_REQUIRED_COLUMNS) - set(columns)
            if missing:
                fewest_missing = min(fewest_missing, missing, key=len)
                continue
            for column in _COLUMNS:
                if columns.count(column) > 1:
                    raise ValueError(f"line {number}: there are two columns called {column}")
            return _CsvHeader(number, delimiter, columns)
    raise ValueError(
        f"the header needs the columns {', '.join(_REQUIRED_COLUMNS)}; "
        f"it lacks {', '.join(sorted(fewest_missing))}"
    )


def _normalize_label(label: str) -> str:
    return label.strip().strip("\ufeff").lower()


def _parse_row(row: Mapping[str, object]) -> SeedRow:
    _reject_misspelt_columns(row)
    task = _read_cell(row, "task")
    if not task:
        raise ValueError("task is empty")

    attempts = _read_count(row, "attempts")
    passes = _read_count(row, "passes")
    if passes > attempts:
        raise ValueError(f"passes ({passes}) is more than attempts ({attempts})")
    cost = _read_count(row, "cost") if _read_cell(row, "cost") else 1
    if max(attempts, cost) > input_limits.ATTEMPTS:
        raise ValueError(f"attempts and cost can be {input_limits.ATTEMPTS:,} at most")
    return SeedRow(task, attempts, passes, parse_skills(row.get("skills")), cost)


def _reject_misspelt_columns(row: Mapping[str, object]) -> None:
    absent_columns = [column for column in _OPTIONAL_COLUMNS if column not in row]
    for name in row.keys() - _COLUMNS:
        # The first letter must match, because a column such as "host" or "lost" is no misspelling of "cost".
        intended = find_close_key(name, [column for column in absent_columns if column[0] == name[:1]])
        if intended:
            raise ValueError(f"there is no column {name[:80]}; did you mean {intended}?")


def _read_cell(row: Mapping[str, object], column: str) -> str:
    value = row.get(column)
    return "" if value is None else str(value).strip()


def _read_count(row: Mapping[str, object], column: str) -> int:
    text = _read_cell(row, column)
    if not text:
        raise ValueError(f"{column} is empty; write 0 for a task that has not been measured")
    if _GROUPED_NUMBER.fullmatch(text):
        return int(re.sub(r"\D", "", text.partition(".")[0]))
    if _SCIENTIFIC_NUMBER.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    plain = _PLAIN_NUMBER.fullmatch(text)
    if plain and not _AMBIGUOUS_NUMBER.fullmatch(text):
        return int(plain[1])
    raise ValueError(f"{column} is {text[:80]!r}; write a whole number of 0 or more, in plain digits")
