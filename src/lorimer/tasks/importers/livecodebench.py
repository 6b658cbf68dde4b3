"""This module imports LiveCodeBench's code generation rows, such as test.jsonl. They hold no solutions."""

import base64
import json
import pickletools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorimer.core import input_limits
from lorimer.core.wording import format_bytes
from lorimer.tasks.importers.base import ImportEntry
from lorimer.tasks.importers.problem import CodingProblem, build_statement
from lorimer.tasks.importers.rows import Row, list_row_entries


def list_entries(source: Path) -> Iterator[ImportEntry]:
    return list_row_entries(source, lambda row, _: f"livecodebench-{row['question_id']}", _read_row)


def _read_row(row: Row) -> CodingProblem:
    public_tests = json.loads(row["public_test_cases"])
    private_tests = json.loads(_unpack_private_cases(row["private_test_cases"]))
    tests = [*public_tests, *private_tests]
    function = json.loads(row.get("metadata") or "{}").get("func_name")
    starter = row.get("starter_code") or ""

    cases: dict[str, Any]
    if function:
        calls = []
        for test in tests:
            arguments = [json.loads(line) for line in test["input"].strip().split("\n")]
            calls.append([arguments, [json.loads(test["output"])]])
        cases = {"kind": "calls", "function": function, "tolerance": 0, "cases": calls}
    else:
        texts = [[test["input"], test["output"]] for test in tests]
        cases = {"kind": "stdin", "tolerance": 0, "cases": texts}

    return CodingProblem(
        statement=build_statement(row["question_content"], function, bool(starter)),
        starter=starter,
        reference=None,
        cases=cases,
        metadata={name: str(row.get(name) or "") for name in ("difficulty", "platform", "contest_date")},
    )


def _unpack_private_cases(text: str) -> str:
    """Return the JSON of the private cases, which may come as a compressed pickle of that JSON.

    The pickle is only scanned for its one string, because loading it could run any code.
    """
    if text.lstrip().startswith("["):
        return text

    decompressor = zlib.decompressobj()
    try:
        pickled = decompressor.decompress(base64.b64decode(text), input_limits.WHOLE_FILE_BYTES)
    except zlib.error as error:
        raise ValueError(f"its private cases are damaged: {error}") from error

    strings = []
    if decompressor.eof:
        strings = [value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)]
    if len(strings) != 1:
        limit = format_bytes(input_limits.WHOLE_FILE_BYTES)
        raise ValueError(f"its private cases are not one text of at most {limit}")
    return strings[0]
