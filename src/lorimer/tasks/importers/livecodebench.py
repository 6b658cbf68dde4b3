"""LiveCodeBench's code generation rows: test.jsonl, test2.jsonl and so on. They hold no solutions."""

import base64
import json
import pickletools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lorimer.core import input_limits
from lorimer.core.wording import format_bytes
from lorimer.tasks.importers.problem import Entry, Problem, instruction_for
from lorimer.tasks.importers.rows import Row, entries_of


def entries(source: Path) -> Iterator[Entry]:
    return entries_of(source, lambda row, _: f"livecodebench-{row['question_id']}", _problem)


def _problem(row: Row) -> Problem:
    tests = [*json.loads(row["public_test_cases"]), *json.loads(_unpacked(row["private_test_cases"]))]
    function, starter = (
        json.loads(row.get("metadata") or "{}").get("func_name"),
        row.get("starter_code") or "",
    )
    cases: dict[str, Any]
    if function:
        calls = [
            [list(map(json.loads, one["input"].strip().split("\n"))), [json.loads(one["output"])]]
            for one in tests
        ]
        cases = {"kind": "calls", "function": function, "tolerance": 0, "cases": calls}
    else:
        cases = {"kind": "stdin", "tolerance": 0, "cases": [[one["input"], one["output"]] for one in tests]}
    facts = {name: str(row.get(name) or "") for name in ("difficulty", "platform", "contest_date")}
    return Problem(
        instruction_for(row["question_content"], function, bool(starter)), starter, None, cases, facts
    )


def _unpacked(text: str) -> str:
    """JSON, or else a compressed pickle of it. The pickle is only scanned: loading one could run anything."""
    if text.lstrip().startswith("["):
        return text
    try:
        stream = zlib.decompressobj()
        pickled = stream.decompress(base64.b64decode(text), input_limits.WHOLE_FILE_BYTES)
    except zlib.error as error:
        raise ValueError(f"its private cases are damaged: {error}") from error
    texts = (
        [value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)] if stream.eof else []
    )
    if len(texts) != 1:
        most = format_bytes(input_limits.WHOLE_FILE_BYTES)
        raise ValueError(f"its private cases are not one text of at most {most}")
    return texts[0]
