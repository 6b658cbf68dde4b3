"""Tasks of your own, one a line: an image, an instruction and a test command."""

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
from lorimer.tasks.importers.problem import Entry
from lorimer.tasks.importers.rows import Row, entries_of, numbered_rows

_Text = Annotated[str, Field(min_length=1)]
_TEST = """#!/bin/bash
if bash -e -o pipefail -c {command}; then reward=1; else reward=0; fi
rm -rf /logs/verifier/reward.*
echo "$reward" > /logs/verifier/reward.txt
"""
# What other formats call our keys.
_OTHER_NAMES = {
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
_NOTE = re.compile(r"notes?|comments?|_.*")
_MOST_NAMED_KEYS = 10
_BAD_LINE = (ValueError, LookupError, TypeError, AttributeError)  # Such a line makes no task.


class _Line(BaseModel):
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
        tables: dict[str, dict[str, object]] = {
            "metadata": {"id": self.id, "group": self.group, "split": self.split},
            "agent": {"timeout_sec": self.agent_seconds},
            "verifier": {"timeout_sec": self.test_seconds, "env": self.test_env},
            "environment": {"docker_image": self.image, "workdir": self.workdir, "memory_mb": self.memory_mb},
        }
        given = {
            name: {key: value for key, value in table.items() if value} for name, table in tables.items()
        }
        texts = {
            "task.toml": tomlkit.dumps({"schema_version": "1.4", **given}),
            "instruction.md": self.instruction + "\n",
            "tests/test.sh": _TEST.format(command=shlex.quote(self.test_command)),
        }
        if self.solution:
            texts["solution/solve.sh"] = (
                ("" if self.solution.startswith("#!") else "#!/bin/bash\n") + self.solution + "\n"
            )
        write_texts(folder, {name: text.replace("\r\n", "\n") for name, text in texts.items()})


def entries(source: Path) -> Iterator[Entry]:
    for _ in numbered_rows(source, input_limits.TEXT_BYTES):
        pass  # a file that is damaged or over a limit is refused before any task is written
    return entries_of(source, _name, _read, input_limits.TEXT_BYTES)


def fingerprint(source: Path) -> str:
    """Return a hash of what the lines say. Their order, their layout and the user's notes do not count."""
    lines = set()
    for _, read in entries(source):
        with suppress(*_BAD_LINE):
            given = cast(_Line, read()).model_dump(exclude_unset=True)
            lines.add(json.dumps(given, sort_keys=True))
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()


def unknown_keys(source: Path) -> list[str]:
    """Return a message for each key that is ignored in a line that makes a task."""
    keys: dict[str, None] = {}

    def note_keys(row: Row) -> _Line:
        line = _read(row)
        keys.update(dict.fromkeys(_unknown_keys_of(row)))
        return line

    for _, read in entries_of(source, _name, note_keys, input_limits.TEXT_BYTES):
        with suppress(*_BAD_LINE):
            read()
    return [
        f"{source.name}: the key {key[:80]} is unknown and has no effect; a note's key starts with _"
        for key in list(keys)[:_MOST_NAMED_KEYS]
    ]


def _name(row: Row, file: Path) -> str:
    """Never its line's number, which would change as lines come and go."""
    if row.get("id") not in (None, ""):
        return str(row["id"])
    words = " ".join(str(row.get("instruction", row)).split())
    return f"task-{hashlib.sha256(words.encode(errors='replace')).hexdigest()[:12]}"


def _unknown_keys_of(row: Row) -> list[str]:
    return [key for key in row if key not in (*_Line.model_fields, "test") and not _NOTE.fullmatch(key)]


def _read(row: Row) -> _Line:
    if "test" in row and "test_command" in row:
        raise ValueError("test and test_command are two names for one key; give only one")
    for key in _unknown_keys_of(row):
        meant = _OTHER_NAMES.get(key.lower()) or find_close_key(key, _Line.model_fields)
        if meant and meant not in row:
            raise ValueError(f"there is no key {key[:80]}; did you mean {meant}?")
    for key in ("test_command", "test", "solution"):
        if "\0" in str(row.get(key, "")):
            raise ValueError(f"{key}: it holds a NUL character, which no script can")
    try:
        return _Line.model_validate(row)
    except ValidationError as error:
        key, first = pick_first_problem(error)
        raise ValueError(f"{key}: {explain_value(first)}") from error
