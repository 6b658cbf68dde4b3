"""Reading a config file and its --set overrides, and saying where a mistake is."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError

from lorimer.cluster.settings import Role, Toleration, Volume
from lorimer.config.whole import Config
from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.core.redaction import detect_secret_in_setting, explain_secret_refusal
from lorimer.core.section import explain_value, pick_first_problem
from lorimer.core.text import parse_toml, read_text
from lorimer.core.wording import suggest
from lorimer.tasks.builtin.settings import BUILTIN

_PLACES_FOR_SECRETS = {
    "model": "set HF_TOKEN, or the variables for S3",
    "tasks": "set GIT_TOKEN, or the variables for S3",
    "tracking.uri": "set MLFLOW_TRACKING_URI or MLFLOW_TRACKING_PASSWORD",
    "engine.url": "set LORIMER_ENGINE_KEY",
    "engine.arguments": "vLLM gets this process's variables, so set HF_TOKEN or the like",
    "writer.url": "name its variable in writer.api_key_env",
    "warm_start.teacher.url": "name its variable in warm_start.teacher.api_key_env",
    **dict.fromkeys(
        ("writer.api_key_env", "warm_start.teacher.api_key_env", "webhook.url_env"),
        "put it in an environment variable, and give that variable's name",
    ),
}


@dataclass(frozen=True)
class LoadedConfig:
    config: Config
    source: str
    overridden: frozenset[str]

    def error_at(self, key: str, problem: object) -> InputError:
        return InputError(f"{_place(self.source, self.overridden, key)}: {problem}")


def load_config(path: Path, overrides: Sequence[str] = ()) -> LoadedConfig:
    """A relative path in the file is taken from the file's folder, if something is there."""
    values = parse_toml(read_text(path, input_limits.SETTINGS_BYTES), str(path))
    for key in ("model", "tasks", "continue_from"):
        value = values.get(key)
        if isinstance(value, str) and value not in ("", BUILTIN) and (path.parent / value).exists():
            values[key] = str(path.parent / value)
    if isinstance(harness := values.get("harness"), dict):
        for side in ("train", "held_out"):
            if isinstance(harness.get(side), list):
                harness[side] = [_recipe_beside(path, name) for name in harness[side]]
        if isinstance(space := harness.get("space"), str) and (path.parent / space).is_file():
            harness["space"] = str(path.parent / space)
    return build_config(values, str(path), overrides)


def _recipe_beside(config: Path, name: object) -> object:
    found = re.match(r".+\.toml", name, re.I) if isinstance(name, str) else None
    return str(config.parent / str(name)) if found and (config.parent / found[0]).is_file() else name


def build_config(values: dict[str, Any], source: str, overrides: Sequence[str] = ()) -> LoadedConfig:
    overridden = frozenset(_override(values, override) for override in overrides)
    # A stored config is not checked like this, because it must open whatever it holds.
    for key, value in flatten_settings(values).items():
        if kind := detect_secret_in_setting(value):
            remedy = _PLACES_FOR_SECRETS.get(key, "pass it in an environment variable")
            raise InputError(f"{_place(source, overridden, key)}: {explain_secret_refusal(kind, remedy)}")
    try:
        return LoadedConfig(Config.model_validate(values), source, overridden)
    except ValidationError as error:
        key, first = pick_first_problem(error)
        raise InputError(f"{_place(source, overridden, key)}: {_explain(key, first)}") from error


def overrides_alone(overrides: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for override in overrides:
        _override(values, override)
    return values


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Sections as dotted keys. A table whose keys are the user's stays whole, since those may hold dots."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        is_section = isinstance(value, dict) and get_origin(_field_types().get(prefix + name)) is not dict
        flat |= flatten_settings(value, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return flat


@cache
def _field_types(model: type[BaseModel] = Config, prefix: str = "") -> dict[str, Any]:
    types: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        types[prefix + name] = field.annotation
        if isinstance(field.default, BaseModel):
            types |= _field_types(type(field.default), f"{prefix}{name}.")
    return types


def _override(values: dict[str, Any], override: str) -> str:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise InputError(f"--set {override}: write it as key=value, like rounds=3 or train.steps=10")
    *sections, name = key.split(".")
    table = values
    for section in sections:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise InputError(f"--set {key}: {section} is not a section")
    table[name] = _read_value(text, _field_types().get(key))
    return key


def _read_value(text: str, wanted: Any) -> Any:
    """TOML, but a shell has often eaten the quotes."""
    try:
        value = parse_toml(f"value = {text}", "--set")["value"]
    except InputError:
        value = text
        with suppress(ValueError, RecursionError):  # a pipeline's form holds tables as JSON
            value = json.loads(text) if text.startswith("{") else text
    if _takes_list(wanted) and isinstance(value, str):
        return [word.strip() for word in value.strip("[]").split(",") if word.strip()]
    return text if _takes_text(wanted) and not isinstance(value, str) else value


def _takes_list(wanted: Any) -> bool:
    return get_origin(wanted) is list or any(map(_takes_list, get_args(wanted)))


def _takes_text(wanted: Any) -> bool:
    return wanted is str or (
        get_origin(wanted) not in (list, dict) and any(map(_takes_text, get_args(wanted)))
    )


def _place(source: str, overridden: frozenset[str], key: str) -> str:
    was_set = any(f"{name}.".startswith(f"{key}.") for name in overridden)
    return f"{source}: {key}" + (" (from --set)" if was_set else "")


def _explain(key: str, problem: Mapping[str, Any]) -> str:
    if problem["type"] == "extra_forbidden":
        known = list(_field_types())
        section, _, name = key.rpartition(".")
        if key.startswith("cluster.roles."):
            inner = {"tolerations": Toleration.model_fields, "volumes": Volume.model_fields}
            return f"unknown key; {suggest(name, inner.get(section.rpartition('.')[2], Role.model_fields))}"
        elsewhere = [other for other in known if other.rpartition(".")[2] == name]
        if elsewhere:
            return f"unknown key; did you mean {' or '.join(elsewhere)}?"
        siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section]
        return f"unknown key; {suggest(name, siblings)}"
    if problem["type"] == "model_type":
        return f"this is a section: write [{key}] with its keys below"
    return explain_value(problem)
