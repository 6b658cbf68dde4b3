"""This module imports HumanEval, from HumanEval.jsonl.gz or the same rows as Parquet."""

from collections.abc import Iterator
from pathlib import Path

from lorimer.tasks.importers.base import ImportEntry
from lorimer.tasks.importers.problem import CodingProblem, build_statement
from lorimer.tasks.importers.rows import Row, list_row_entries


def list_entries(source: Path) -> Iterator[ImportEntry]:
    return list_row_entries(source, lambda row, _: str(row["task_id"]), _read_row)


def _read_row(row: Row) -> CodingProblem:
    prompt = row["prompt"]
    function = row["entry_point"]
    return CodingProblem(
        statement=build_statement(f"```python\n{prompt.strip()}\n```", function, has_starter=True),
        starter=prompt,
        reference=prompt + row["canonical_solution"],
        # Some tests call the prompt's other functions, so the prompt is also their `helpers`.
        cases={"kind": "asserts", "function": function, "helpers": prompt, "test": row["test"]},
    )
