"""The fingerprint that release 0.1.0 stored for a file of JSON Lines.

That release hashed the task folders that it generated. This module works out the same hash without writing
them, so that its runs resume however the importer changes. Nothing here may follow such a change.
"""

import hashlib
import json
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from lorimer.core import input_limits
from lorimer.tasks.importers.rows import numbered_rows

_TEST_SCRIPT = (
    "#!/bin/bash\n"
    "if bash -e -o pipefail -c {command}; then reward=1; else reward=0; fi\n"
    "rm -rf /logs/verifier/reward.*\n"
    'echo "$reward" > /logs/verifier/reward.txt\n'
)


class _Row(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True, allow_inf_nan=False)

    id: str | None = None
    group: str | None = None
    image: str = Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_./:@-]*$")
    workdir: str | None = Field(default=None, pattern="^/")
    memory_mb: int | None = Field(default=None, gt=0)
    instruction: str = Field(min_length=1)
    solution: str | None = None
    agent_seconds: float | None = Field(default=None, gt=0)
    command: str = Field(min_length=1, validation_alias=AliasChoices("test_command", "test"))
    test_seconds: float | None = Field(default=None, gt=0)
    test_env: dict[str, str] | None = None


def first_release_fingerprint(lines: Path) -> str:
    digests: dict[str, str] = {}
    for _, _, line in numbered_rows(lines, input_limits.TEXT_BYTES):
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):  # it was refused
            row = json.loads(line) if isinstance(line, str) else line
            given = {key: value for key, value in row.items() if value is not None}
            digest = _folder_digest(_files(_Row.model_validate(given)))
            digests.setdefault(_folder_name(given), digest)
    return hashlib.sha256(ascii(sorted(digests.items())).encode()).hexdigest()


def _folder_name(row: dict[str, Any]) -> str:
    title = str(row.get("id", ""))
    if not title:
        instruction = " ".join(str(row["instruction"]).split())
        title = "task-" + _sha256(instruction)[:12]
    return re.sub(r"[^a-z0-9_]+", "-", title.lower()).strip("-")[:100] or "task"


def _files(row: _Row) -> dict[str, str | None]:
    """Return each file's text in the order of their paths, with None for a folder."""
    files: dict[str, str | None] = {"instruction.md": row.instruction + "\n"}
    if row.solution:
        shebang = "" if row.solution.startswith("#!") else "#!/bin/bash\n"
        files["solution"] = None
        files["solution/solve.sh"] = f"{shebang}{row.solution}\n"
    settings = {
        "schema_version": "1.4",
        "metadata": _table(id=row.id, group=row.group),
        "agent": _table(timeout_sec=row.agent_seconds),
        "verifier": _table(timeout_sec=row.test_seconds, env=row.test_env),
        "environment": _table(docker_image=row.image, workdir=row.workdir, memory_mb=row.memory_mb),
    }
    files["task.toml"] = tomlkit.dumps(settings)
    files["tests"] = None
    files["tests/test.sh"] = _TEST_SCRIPT.format(command=shlex.quote(row.command))
    return files


def _table(**values: object) -> dict[str, object]:
    return {key: value for key, value in values.items() if value}


def _folder_digest(files: dict[str, str | None]) -> str:
    listing = ""
    for path, text in files.items():
        content = "no content" if text is None else _sha256(text.replace("\r\n", "\n"))
        listing += f"{path}\0{content}\0"
    return _sha256(listing)[:20]


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
