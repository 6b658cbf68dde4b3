"""This module imports APPS: the unpacked APPS.tar.gz, or the benchmark's rows from Hugging Face."""

import ast
import json
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lorimer.core import input_limits
from lorimer.core.text import read_text
from lorimer.tasks.files.listing import resolve_links, walk
from lorimer.tasks.importers.base import ImportEntry
from lorimer.tasks.importers.problem import CodingProblem, build_statement
from lorimer.tasks.importers.rows import Row, list_row_entries

# The file of a problem's folder that holds each column of a row.
_FILE_BY_COLUMN = {
    "question": "question.txt",
    "solutions": "solutions.json",
    "input_output": "input_output.json",
    "starter_code": "starter_code.py",
}
_TOLERANCE = 1e-6


def list_entries(source: Path) -> Iterator[ImportEntry]:
    """Yield the problems. Python's limit on digits is raised meanwhile, since some cases exceed it."""
    previous_limit = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(input_limits.APPS_DIGITS)
    try:
        yield from _list_folders_or_rows(source)
    finally:
        sys.set_int_max_str_digits(previous_limit)


def _list_folders_or_rows(source: Path) -> Iterator[ImportEntry]:
    paths = walk(resolve_links(source), input_limits.COUNT)
    folders = sorted(path.parent for path in paths if path.name == _FILE_BY_COLUMN["question"])
    if not folders:
        return list_row_entries(source, _name_row, _read_row)
    return ((f"apps-{folder.parent.name}-{folder.name}", partial(_read_folder, folder)) for folder in folders)


def _name_row(row: Row, file: Path) -> str:
    """Return a name that includes the split, because the two splits use the same numbers."""
    split = next((name for name in ("train", "test") if name in file.name), file.parent.name)
    number = int(row["id"] if "id" in row else row["problem_id"])
    return f"apps-{split}-{number:04}"


def _read_folder(folder: Path) -> CodingProblem:
    metadata_file = folder / "metadata.json"
    metadata = json.loads(read_text(metadata_file)) if metadata_file.is_file() else {}
    files = {column: folder / name for column, name in _FILE_BY_COLUMN.items() if (folder / name).is_file()}
    columns = {column: read_text(file, input_limits.ROW_BYTES) for column, file in files.items()}
    return _read_row(metadata | columns)


def _read_row(row: Row) -> CodingProblem:
    tests = json.loads(row.get("input_output") or "{}")
    starter = row.get("starter_code") or ""
    function = tests.get("fn_name")
    pairs = list(zip(tests.get("inputs", ()), tests.get("outputs", ()), strict=True))

    cases: dict[str, Any]
    if function:
        # Some sources wrap each answer in a list, and the rows do not say which. Both forms are accepted.
        is_wrapped = all(isinstance(answer, list) and len(answer) == 1 for _, answer in pairs)
        calls = [[arguments, [answer, *answer] if is_wrapped else [answer]] for arguments, answer in pairs]
        cases = {"kind": "calls", "function": function, "tolerance": _TOLERANCE, "cases": calls}
    else:
        texts = [[_join_lines(stdin), _join_lines(stdout)] for stdin, stdout in pairs]
        cases = {"kind": "stdin", "tolerance": _TOLERANCE, "cases": texts}

    return CodingProblem(
        statement=build_statement(row["question"], function, bool(starter.strip())),
        starter=starter,
        reference=next(filter(_is_python_3, json.loads(row.get("solutions") or "[]")), None),
        cases=cases,
        metadata={name: str(row.get(name) or "") for name in ("difficulty", "url")},
    )


def _join_lines(lines: object) -> str:
    return "\n".join(map(str, lines)) + "\n" if isinstance(lines, list) else str(lines)


def _is_python_3(code: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):
        return False
    return True
