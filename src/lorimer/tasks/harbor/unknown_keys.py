"""This module finds the keys of a task.toml that would be ignored, and guesses what their author meant."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import BaseModel

from lorimer.tasks.harbor.task_file import TaskFile

_OLDER_NAMES = {"version": "schema_version"}
# Harbor once had this key, and many published tasks still set it to false.
_RETIRED_KEYS = ("verifier.restart_environment",)
# These are the keys under [metadata] that Lorimer reads.
_METADATA_KEYS = (
    "split",
    "group",
    "id",
    "benchmark",
    "skills",
    "tags",
    "may_change",
    "keeps_processes",
    "screen",
)
_MIN_SIMILARITY = 0.75


@dataclass(frozen=True)
class UnknownKey:
    """An UnknownKey names a key that would be ignored, the table that has it, and what to tell the user."""

    table: dict[str, Any]
    name: str
    problem: str


def find_unknown_keys(values: dict[str, Any]) -> list[UnknownKey]:
    """Return the keys of a parsed task.toml that would be ignored."""
    return [*_check_table(values, TaskFile, prefix=""), *_check_metadata(values.get("metadata"))]


def find_close_key(name: str, valid_keys: Iterable[str]) -> str | None:
    """Return the valid key that `name` is probably a misspelling of, if there is one."""
    matches = difflib.get_close_matches(name.strip().lower(), valid_keys, n=1, cutoff=_MIN_SIMILARITY)
    return matches[0] if matches else None


def _check_table(table: dict[str, Any], model: type[BaseModel], prefix: str) -> Iterator[UnknownKey]:
    for name, value in table.items():
        field_name = name if prefix else _OLDER_NAMES.get(name, name)
        field = model.model_fields.get(field_name)
        if field is None:
            problem = _explain_unknown_key(name, value, model, prefix)
            if problem:
                yield UnknownKey(table, name, problem)
            continue

        inner_model = _find_model(field.annotation)
        if inner_model:
            for inner_table in value if isinstance(value, list) else [value]:
                if isinstance(inner_table, dict):
                    yield from _check_table(inner_table, inner_model, f"{prefix}{name}.")


def _check_metadata(metadata: object) -> Iterator[UnknownKey]:
    """Yield the keys under [metadata] that differ only in case or spaces from one that Lorimer reads.

    Any key is allowed there, but ignoring `Split` would let a held-out task be trained on.
    """
    if not isinstance(metadata, dict):
        return
    for name in metadata:
        intended = name.strip().lower()
        if intended in _METADATA_KEYS and intended not in metadata:
            yield UnknownKey(metadata, name, f"metadata.{name} is not read; did you mean {intended}?")


def _explain_unknown_key(name: str, value: object, model: type[BaseModel], prefix: str) -> str | None:
    """Return the message for a key that a table does not declare, or None if the key is allowed."""
    problem = f"there is no key {prefix}{name[:80]}"
    intended = find_close_key(name, model.model_fields)
    if intended:
        return f"{problem}; did you mean {intended}?"
    if name in TaskFile.model_fields:
        return f"{problem}; did you mean it at the top, before the first table?"
    right_tables = _find_tables_with_key(name)
    if right_tables:
        place = "" if prefix else " at the top"
        return f"{problem}{place}; did you mean it under {' or '.join(right_tables)}?"

    # A table that allows extra keys reports one that asks for something, such as a TPU, as an unmet need.
    # An empty list asks for nothing, but `internet = false` does, and must not be silently ignored.
    is_switched_off = value == 0 and prefix + name not in _RETIRED_KEYS
    if model.model_config.get("extra") == "allow" and not is_switched_off:
        return None
    return f"{problem}; keys of your own go under [metadata]"


def _find_tables_with_key(key: str) -> list[str]:
    if key in _METADATA_KEYS:
        return ["[metadata]"]
    models = {name: _find_model(field.annotation) for name, field in TaskFile.model_fields.items()}
    return [f"[{name}]" for name, model in models.items() if model and key in model.model_fields]


def _find_model(annotation: Any) -> type[BaseModel] | None:
    """Return the table's model in a type such as `Healthcheck | None` or `list[Artifact]`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_find_model, get_args(annotation))), None)
