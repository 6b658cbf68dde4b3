"""A programming problem, and the task that poses it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import tomlkit

from lorimer.tasks.files.contents import write_texts

CASE_SECONDS = 6
_LONGEST_TEST_SECONDS = 1800
_GRADER = Path(__file__).with_name("grader.py")


@dataclass(frozen=True)
class Problem:
    """`cases` is what grader.py reads. A `reference` is a whole solution.py."""

    statement: str
    starter: str
    reference: str | None
    cases: dict[str, Any]
    facts: dict[str, str] = field(default_factory=dict)

    def write(self, benchmark: str, folder: Path) -> None:
        _write_problem(self, benchmark, folder)


class Importable(Protocol):
    def write(self, benchmark: str, folder: Path) -> None: ...


# A task's name, and how to read it. Reading may fail for one task alone.
Entry = tuple[str, Callable[[], Importable]]


def instruction_for(statement: str, function: str | None, has_starter: bool) -> str:
    start = "Complete" if has_starter else "Write"
    use = (
        f"The tests call its `{function}`." if function else "It reads standard input and prints its answer."
    )
    return f"{start} /app/solution.py, in Python 3. {use}\n\n{statement.strip()}"


def _write_problem(problem: Problem, benchmark: str, folder: Path) -> None:
    if problem.cases.get("cases") == []:
        raise ValueError("it has no test cases")
    seconds = min(60 + CASE_SECONDS * len(problem.cases.get("cases", ())), _LONGEST_TEST_SECONDS)
    facts = {name: value for name, value in problem.facts.items() if value}
    description = {
        "schema_version": "1.4",
        "metadata": {"benchmark": benchmark, "tags": ["python"], **facts},
        "verifier": {"timeout_sec": seconds},
        "environment": {"network_mode": "no-network"},
    }
    texts = {
        "task.toml": tomlkit.dumps(description),
        "instruction.md": problem.statement + "\n",
        "environment/Dockerfile": "FROM python:3.12-slim-bookworm\nWORKDIR /app\nCOPY solution.py .\n",
        "environment/solution.py": problem.starter,
        "tests/test.sh": "#!/bin/bash\npython3 -I /tests/grader.py || echo 0 > /logs/verifier/reward.json\n",
        "tests/grader.py": _GRADER.read_text(encoding="utf-8"),
        "tests/cases.json": json.dumps({"seconds": CASE_SECONDS, **problem.cases}),
    }
    if problem.reference is not None:
        texts["solution/solve.sh"] = _writing(problem.reference)
    write_texts(folder, texts)


def _writing(code: str) -> str:
    """In the script itself, so that a warm start can type it as one command."""
    end = "END"
    while end in code:
        end += "_"
    return f"#!/bin/bash\ncat > /app/solution.py <<'{end}'\n{code.rstrip()}\n{end}\n"
