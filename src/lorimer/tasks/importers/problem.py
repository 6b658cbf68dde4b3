"""This module writes a programming problem, from HumanEval, APPS or LiveCodeBench, as a Harbor task."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit

from lorimer.tasks.files.contents import write_texts

CASE_SECONDS = 6
_MAX_TEST_SECONDS = 1800
_GRADER = Path(__file__).with_name("grader.py")


@dataclass(frozen=True)
class CodingProblem:
    """A CodingProblem asks the agent to complete /app/solution.py, which grader.py then tests."""

    statement: str
    starter: str
    """The text of solution.py as the agent finds it."""
    reference: str | None
    """A whole correct solution.py, if the benchmark publishes one."""
    cases: dict[str, Any]
    """The tests, in the form that grader.py reads."""
    metadata: dict[str, str] = field(default_factory=dict)

    def write(self, benchmark: str, folder: Path) -> None:
        if self.cases.get("cases") == []:
            raise ValueError("it has no test cases")

        case_count = len(self.cases.get("cases", ()))
        metadata = {name: value for name, value in self.metadata.items() if value}
        task_file = {
            "schema_version": "1.4",
            "metadata": {"benchmark": benchmark, "tags": ["python"], **metadata},
            "verifier": {"timeout_sec": min(60 + CASE_SECONDS * case_count, _MAX_TEST_SECONDS)},
            "environment": {"network_mode": "no-network"},
        }
        test_script = "#!/bin/bash\npython3 -I /tests/grader.py || echo 0 > /logs/verifier/reward.json\n"
        texts = {
            "task.toml": tomlkit.dumps(task_file),
            "instruction.md": self.statement + "\n",
            "environment/Dockerfile": "FROM python:3.12-slim-bookworm\nWORKDIR /app\nCOPY solution.py .\n",
            "environment/solution.py": self.starter,
            "tests/test.sh": test_script,
            "tests/grader.py": _GRADER.read_text(encoding="utf-8"),
            "tests/cases.json": json.dumps({"seconds": CASE_SECONDS, **self.cases}),
        }
        if self.reference is not None:
            texts["solution/solve.sh"] = _build_oracle(self.reference)
        write_texts(folder, texts)


def build_statement(question: str, function: str | None, has_starter: bool) -> str:
    """Return a problem's instruction: which file to write and how it is tested, and then the question."""
    verb = "Complete" if has_starter else "Write"
    usage = (
        f"The tests call its `{function}`." if function else "It reads standard input and prints its answer."
    )
    return f"{verb} /app/solution.py, in Python 3. {usage}\n\n{question.strip()}"


def _build_oracle(code: str) -> str:
    """Return a solve.sh that contains the code itself, so that a warm start can type it as one command."""
    end_marker = "END"
    while end_marker in code:
        end_marker += "_"
    return f"#!/bin/bash\ncat > /app/solution.py <<'{end_marker}'\n{code.rstrip()}\n{end_marker}\n"
