"""Finding the keys of a task.toml that would be ignored, and what their author may have meant."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import BaseModel

from lorimer.tasks.harbor.task_file import TaskFile

_OLDER_NAMES = {"version": "schema_version"}
# Harbor once had this key, and many published tasks still set it to false.
_RETIRED = ("verifier.restart_environment",)
_READ_IN_METADATA = ("split", "group", "id", "benchmark", "skills", "tags", "may_change", "keeps_processes")
_LEAST_SIMILARITY = 0.75


@dataclass(frozen=True)
class UnknownKey:
    table: dict[str, Any]
    name: str
    problem: str


def unknown_keys(values: dict[str, Any]) -> list[UnknownKey]:
    return [*_unknown_in(values, TaskFile, prefix=""), *_miswritten_in(values.get("metadata"))]


def find_close_key(name: str, known: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(name.strip().lower(), known, n=1, cutoff=_LEAST_SIMILARITY)
    return matches[0] if matches else None


def _unknown_in(table: dict[str, Any], model: type[BaseModel], prefix: str) -> Iterator[UnknownKey]:
    for name, value in table.items():
        field = model.model_fields.get(name if prefix else _OLDER_NAMES.get(name, name))
        if field is None:
            problem = _problem(name, value, model, prefix)
            if problem:
                yield UnknownKey(table, name, problem)
        elif inner_model := _model_in(field.annotation):
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, dict):
                    yield from _unknown_in(inner, inner_model, f"{prefix}{name}.")


def _miswritten_in(metadata: object) -> Iterator[UnknownKey]:
    """Any key may stand under [metadata], but `Split` would leave a held-out task to be trained on."""
    if isinstance(metadata, dict):
        for name in metadata:
            meant = name.strip().lower()
            if meant in _READ_IN_METADATA and meant not in metadata:
                yield UnknownKey(metadata, name, f"metadata.{name} is not read; did you mean {meant}?")


def _problem(name: str, value: object, model: type[BaseModel], prefix: str) -> str | None:
    problem = f"there is no key {prefix}{name[:80]}"
    if meant := find_close_key(name, model.model_fields):
        return f"{problem}; did you mean {meant}?"
    if name in TaskFile.model_fields:
        return f"{problem}; did you mean it at the top, before the first table?"
    homes = _tables_with(name)
    if homes:
        place = "" if prefix else " at the top"
        return f"{problem}{place}; did you mean it under {' or '.join(homes)}?"
    # Such a table reports a key that asks for something, such as a TPU, as an unmet need. An empty list
    # asks for nothing, but `internet = false` does.
    is_switched_off = value == 0 and prefix + name not in _RETIRED
    if model.model_config.get("extra") == "allow" and not is_switched_off:
        return None
    return f"{problem}; keys of your own go under [metadata]"


def _tables_with(key: str) -> list[str]:
    models = {name: _model_in(field.annotation) for name, field in TaskFile.model_fields.items()}
    homes = [name for name, model in models.items() if model and key in model.model_fields]
    return ["[metadata]"] if key in _READ_IN_METADATA else [f"[{name}]" for name in homes]


def _model_in(annotation: Any) -> type[BaseModel] | None:
    """Return the table's model in a type such as `Healthcheck | None` or `list[Artifact]`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
