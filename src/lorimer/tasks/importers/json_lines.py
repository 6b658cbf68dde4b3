"""This module imports a user's own tasks from JSON Lines, each an image, an instruction and a test."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, cast

import tomlkit
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from lorimer.core import input_limits
from lorimer.core.section import explain_value, must_match, pick_first_problem
from lorimer.tasks.files.contents import write_texts
from lorimer.tasks.harbor.unknown_keys import find_close_key
from lorimer.tasks.harbor.values import PositiveFloat, PositiveInt
from lorimer.tasks.importers.base import ImportEntry
from lorimer.tasks.importers.rows import Row, list_row_entries, numbered_rows

_Text = Annotated[str, Field(min_length=1)]
_TEST = """#!/bin/bash
if bash -e -o pipefail -c {command}; then reward=1; else reward=0; fi
rm -rf /logs/verifier/reward.*
echo "$reward" > /logs/verifier/reward.txt
"""
# These are the names that other formats have for our keys.
_KEY_BY_SYNONYM = {
    **dict.fromkeys(("cwd", "dir", "working_dir", "working_directory"), "workdir"),
    **dict.fromkeys(("timeout", "timeout_sec", "agent_timeout", "agent_timeout_sec"), "agent_seconds"),
    **dict.fromkeys(("test_timeout", "test_timeout_sec", "verifier_timeout_sec"), "test_seconds"),
    **dict.fromkeys(("docker_image", "image_name"), "image"),
    **dict.fromkeys(("test_cmd", "command"), "test_command"),
    **dict.fromkeys(("oracle", "solve"), "solution"),
    "prompt": "instruction",
    "task_id": "id",
    "env": "test_env",
    **dict.fromkeys(("held_out", "held-out", "heldout"), "split"),
}
_NOTE_KEY = re.compile(r"notes?|comments?|_.*")
_MAX_KEYS_REPORTED = 10
_BAD_LINE_ERRORS = (ValueError, LookupError, TypeError, AttributeError)  # Such a line makes no task.


class _TaskLine(BaseModel):
    """A _TaskLine is one line of the file. Its fields' names and values make up the file's fingerprint."""

    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True, allow_inf_nan=False)

    image: Annotated[str, must_match(r"\w[\w./:@-]*", "an image's name")]
    instruction: _Text
    test_command: _Text = Field(validation_alias=AliasChoices("test_command", "test"))
    solution: str | None = None
    id: str | None = None
    group: str | None = None
    split: str | None = None
    workdir: Annotated[str, must_match(r"/.*", "an absolute path")] | None = None
    test_seconds: PositiveFloat | None = None
    agent_seconds: PositiveFloat | None = None
    memory_mb: PositiveInt | None = None
    test_env: dict[str, str] | None = None

    def write(self, benchmark: str, folder: Path) -> None:
        task_file = {
            "schema_version": "1.4",
            "metadata": _make_table(id=self.id, group=self.group, split=self.split),
            "agent": _make_table(timeout_sec=self.agent_seconds),
            "verifier": _make_table(timeout_sec=self.test_seconds, env=self.test_env),
            "environment": _make_table(
                docker_image=self.image, workdir=self.workdir, memory_mb=self.memory_mb
            ),
        }
        texts = {
            "task.toml": tomlkit.dumps(task_file),
            "instruction.md": self.instruction + "\n",
            "tests/test.sh": _TEST.format(command=shlex.quote(self.test_command)),
        }
        if self.solution:
            shebang = "" if self.solution.startswith("#!") else "#!/bin/bash\n"
            texts["solution/solve.sh"] = f"{shebang}{self.solution}\n"
        write_texts(folder, {name: text.replace("\r\n", "\n") for name, text in texts.items()})


def list_entries(source: Path) -> Iterator[ImportEntry]:
    """Return the lines' entries. A file that is damaged or over a limit is refused before any is returned."""
    for _ in numbered_rows(source, input_limits.TEXT_BYTES):
        pass
    return list_row_entries(source, _name_row, _read_row, input_limits.TEXT_BYTES)


def compute_fingerprint(source: Path) -> str:
    """Return a hash of what the lines say. Their order, their layout and the user's notes do not count."""
    lines = set()
    for _, read_line in list_entries(source):
        with suppress(*_BAD_LINE_ERRORS):
            values = cast(_TaskLine, read_line()).model_dump(exclude_unset=True)
            lines.add(json.dumps(values, sort_keys=True))
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()


def describe_unknown_keys(source: Path) -> list[str]:
    """Return a message for each key that is ignored in a line that makes a task."""
    keys: dict[str, None] = {}

    def read_and_record_keys(row: Row) -> _TaskLine:
        line = _read_row(row)
        keys.update(dict.fromkeys(_find_unknown_keys(row)))
        return line

    for _, read_line in list_row_entries(source, _name_row, read_and_record_keys, input_limits.TEXT_BYTES):
        with suppress(*_BAD_LINE_ERRORS):
            read_line()
    return [
        f"{source.name}: the key {key[:80]} is unknown and has no effect; a note's key starts with _"
        for key in list(keys)[:_MAX_KEYS_REPORTED]
    ]


def _make_table(**values: object) -> dict[str, object]:
    return {key: value for key, value in values.items() if value}


def _name_row(row: Row, file: Path) -> str:
    """Return the line's id, or else a hash of its instruction. Its number would change as lines are added."""
    if row.get("id") not in (None, ""):
        return str(row["id"])
    words = " ".join(str(row.get("instruction", row)).split())
    return f"task-{hashlib.sha256(words.encode(errors='replace')).hexdigest()[:12]}"


def _find_unknown_keys(row: Row) -> list[str]:
    valid_keys = (*_TaskLine.model_fields, "test")
    return [key for key in row if key not in valid_keys and not _NOTE_KEY.fullmatch(key)]


def _read_row(row: Row) -> _TaskLine:
    if "test" in row and "test_command" in row:
        raise ValueError("test and test_command are two names for one key; give only one")
    for key in _find_unknown_keys(row):
        intended = _KEY_BY_SYNONYM.get(key.lower()) or find_close_key(key, _TaskLine.model_fields)
        if intended and intended not in row:
            raise ValueError(f"there is no key {key[:80]}; did you mean {intended}?")
    for key in ("test_command", "test", "solution"):
        if "\0" in str(row.get(key, "")):
            raise ValueError(f"{key}: it holds a NUL character, which no script can")

    try:
        return _TaskLine.model_validate(row)
    except ValidationError as error:
        key, problem = pick_first_problem(error)
        raise ValueError(f"{key}: {explain_value(problem)}") from error
