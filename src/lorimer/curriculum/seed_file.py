"""Reading pass counts from CSV or JSON Lines."""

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
from lorimer.curriculum.skills import skills_in
from lorimer.tasks.harbor.unknown_keys import find_close_key

_REQUIRED = ("task", "attempts", "passes")
_OPTIONAL = ("skills", "cost")
_JSON_START = re.compile(r"\s*(?:(?:#|//).*\n\s*){0,50}[{\[]")
_DELIMITERS = ",;\t|"
# Whole numbers as spreadsheets write them: 1,234 and 1 234 are grouped, 8.0 and 8,00 are 8.
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[, '\u00a0\u202f]\d{3})+(?:\.0+)?")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_SCIENTIFIC = re.compile(r"\d(\.\d+)?[eE]\+?\d{1,2}")
_PLAIN = re.compile(r"\+?(\d+)(?:[.,]0*)?")

_Row = tuple[int, Mapping[str, object]]  # with its line number


@dataclass(frozen=True)
class SeedRow:
    task: str
    attempts: int
    passes: int
    skills: tuple[str, ...]
    cost: int  # of rewriting it


def read_seeds(path: Path) -> list[SeedRow]:
    text = read_text(path)
    if cause := diagnose_non_plain_text(text):
        raise InputError(f"{path}: {cause}")
    seeds: dict[str, SeedRow] = {}
    try:
        for line, row in _json_rows(text) if _JSON_START.match(text) else _csv_rows(text):
            try:
                seed = _seed({_plain(name): value for name, value in row.items()})
            except ValueError as error:
                raise ValueError(f"line {line}: {error}") from error
            if seed.task in seeds:
                raise ValueError(f"line {line}: task {seed.task!r} is listed twice")
            seeds[seed.task] = seed
            if len(seeds) > input_limits.COUNT:
                raise ValueError(f"it lists over {input_limits.COUNT:,} tasks")
    except RecursionError as error:
        raise InputError(f"{path}: its JSON is nested too deeply") from error
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from error
    if not seeds:
        raise InputError(f"{path} lists no task")
    *others, last = seeds.values()
    return others if _is_total(last, others) else [*others, last]


def _is_total(row: SeedRow, above: list[SeedRow]) -> bool:
    """The row of sums that a spreadsheet may end with."""
    is_named_so = _plain(row.task).rstrip(":") in ("total", "totals", "grand total", "sum")
    return is_named_so and bool(above) and row.attempts == sum(seed.attempts for seed in above)


def _json_rows(text: str) -> Iterator[_Row]:
    """Objects one after another, or one array of them."""
    decoder = json.JSONDecoder(object_pairs_hook=reject_duplicate_keys)
    at = 0
    line = 1
    while start := re.compile(r"\S").search(text, at):
        line += text.count("\n", at, start.start())
        try:
            value, at = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            advice = hint_at_look_alike(text[error.pos : error.pos + 1])
            raise ValueError(f"line {error.lineno}: not valid JSON: {error.msg}{advice}") from error
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from error
        for row in value if isinstance(value, list) else [value]:
            if not isinstance(row, dict):
                raise ValueError(f"line {line}: expected an object with {', '.join(_REQUIRED)}")
            yield line, row
        line += text.count("\n", start.start(), at)


def _csv_rows(text: str) -> Iterator[_Row]:
    skipped, delimiter, header = _find_header(text)
    body = io.StringIO("\n".join(text.split("\n")[skipped:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    line = skipped
    for cells in reader:
        if any(_holds_a_row(cell, delimiter) for cell in cells):
            raise ValueError(f"line {line + 1}: a quote is not closed")
        line, filled = skipped + reader.line_num, [cell for cell in cells if cell.strip()]
        is_comment = len(filled) == 1 and filled[0].startswith("#")
        if not filled or is_comment or list(map(_plain, cells)) == header:
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"line {line}: more cells than the header has; quote text that holds {delimiter!r}"
            )
        yield line, dict(zip(header, cells, strict=False))


def _holds_a_row(cell: str, delimiter: str) -> bool:
    """A cell may have several lines. One whose quote is never closed takes in the rows below it."""
    return any(line.count(delimiter) >= len(_REQUIRED) - 1 for line in cell.split("\n")[1:])


def _find_header(text: str) -> tuple[int, str, list[str]]:
    """Its line number, delimiter and names. A spreadsheet may have put a title above it."""
    missing = set(_REQUIRED)
    for number, line in enumerate(text.split("\n", 50)[:50], 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = list(map(_plain, cells))
            missing = min(missing, set(_REQUIRED) - set(header), key=len)
            if not missing:
                if twice := [name for name in (*_REQUIRED, *_OPTIONAL) if header.count(name) > 1]:
                    raise ValueError(f"line {number}: there are two columns called {twice[0]}")
                return number, delimiter, header
    raise ValueError(
        f"the header needs the columns {', '.join(_REQUIRED)}; it lacks {', '.join(sorted(missing))}"
    )


def _plain(name: str) -> str:
    return name.strip().strip("\ufeff").lower()


def _seed(row: Mapping[str, object]) -> SeedRow:
    for name in row.keys() - {*_REQUIRED, *_OPTIONAL}:
        # A column such as "host" or "lost" is no misspelling of "cost".
        lacking = [column for column in _OPTIONAL if column not in row and column[0] == name[:1]]
        if meant := find_close_key(name, lacking):
            raise ValueError(f"there is no column {name[:80]}; did you mean {meant}?")
    task = "" if row.get("task") is None else str(row["task"]).strip()
    if not task:
        raise ValueError("task is empty")
    attempts, passes = _count(row, "attempts"), _count(row, "passes")
    if passes > attempts:
        raise ValueError(f"passes ({passes}) is more than attempts ({attempts})")
    cost = 1 if row.get("cost") is None or not str(row["cost"]).strip() else _count(row, "cost")
    if max(attempts, cost) > input_limits.ATTEMPTS:
        raise ValueError(f"attempts and cost can be {input_limits.ATTEMPTS:,} at most")
    return SeedRow(task, attempts, passes, skills_in(row.get("skills")), cost)


def _count(row: Mapping[str, object], name: str) -> int:
    text = "" if row.get(name) is None else str(row[name]).strip()
    if not text:
        raise ValueError(f"{name} is empty; write 0 for a task that has not been measured")
    if _GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", text.partition(".")[0]))
    if _SCIENTIFIC.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    if (plain := _PLAIN.fullmatch(text)) and not _AMBIGUOUS.fullmatch(text):
        return int(plain[1])
    raise ValueError(f"{name} is {text[:80]!r}; write a whole number of 0 or more, in plain digits")
