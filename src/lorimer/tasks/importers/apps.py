"""APPS: the unpacked APPS.tar.gz, with a folder for each problem, or its rows from Hugging Face."""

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
from lorimer.tasks.files.listing import real_path, walk
from lorimer.tasks.importers.problem import Entry, Problem, instruction_for
from lorimer.tasks.importers.rows import Row, entries_of

_FILES = {
    "question": "question.txt",
    "solutions": "solutions.json",
    "input_output": "input_output.json",
    "starter_code": "starter_code.py",
}
_TOLERANCE = 1e-6


def entries(source: Path) -> Iterator[Entry]:
    """Some cases hold numbers longer than Python reads, so its limit is raised until the last entry."""
    usual_digits = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(input_limits.APPS_DIGITS)
    try:
        yield from _entries(source)
    finally:
        sys.set_int_max_str_digits(usual_digits)


def _entries(source: Path) -> Iterator[Entry]:
    paths = walk(real_path(source), input_limits.COUNT)
    folders = sorted(path.parent for path in paths if path.name == _FILES["question"])
    if not folders:
        return entries_of(source, _name, _problem)
    return ((f"apps-{folder.parent.name}-{folder.name}", partial(_from_folder, folder)) for folder in folders)


def _name(row: Row, file: Path) -> str:
    """The two splits use the same numbers."""
    split = next((name for name in ("train", "test") if name in file.name), file.parent.name)
    return f"apps-{split}-{int(row['id'] if 'id' in row else row['problem_id']):04}"


def _from_folder(folder: Path) -> Problem:
    row = json.loads(read_text(folder / "metadata.json")) if (folder / "metadata.json").is_file() else {}
    files = {key: folder / name for key, name in _FILES.items() if (folder / name).is_file()}
    return _problem(row | {key: read_text(file, input_limits.ROW_BYTES) for key, file in files.items()})


def _problem(row: Row) -> Problem:
    tests, starter = json.loads(row.get("input_output") or "{}"), row.get("starter_code") or ""
    function, pairs = (
        tests.get("fn_name"),
        list(zip(tests.get("inputs", ()), tests.get("outputs", ()), strict=True)),
    )
    cases: dict[str, Any]
    if function:
        # Some sources wrap each answer in a list, and the rows do not say which.
        is_wrapped = all(isinstance(answer, list) and len(answer) == 1 for _, answer in pairs)
        calls = [[given, [answer, *answer] if is_wrapped else [answer]] for given, answer in pairs]
        cases = {"kind": "calls", "function": function, "tolerance": _TOLERANCE, "cases": calls}
    else:
        cases = {
            "kind": "stdin",
            "tolerance": _TOLERANCE,
            "cases": [list(map(_text, pair)) for pair in pairs],
        }
    return Problem(
        statement=instruction_for(row["question"], function, bool(starter.strip())),
        starter=starter,
        reference=next(filter(_is_python_3, json.loads(row.get("solutions") or "[]")), None),
        cases=cases,
        facts={name: str(row.get(name) or "") for name in ("difficulty", "url")},
    )


def _text(lines: object) -> str:
    return "\n".join(map(str, lines)) + "\n" if isinstance(lines, list) else str(lines)


def _is_python_3(code: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):
        return False
    return True
