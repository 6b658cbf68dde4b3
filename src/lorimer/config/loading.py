"""This module reads a config file, applies `KEY=VALUE` overrides to it, and says where a mistake is.

`overrides_name` is what the caller calls its overrides: `settings` in Python, and a flag in a command.
"""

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
from lorimer.reward.settings import split_function
from lorimer.tasks.builtin.settings import BUILTIN

# A config is stored with its run, so it may hold no secret. These say where a key's secret goes instead.
_SECRET_REMEDIES = {
    "model": "set HF_TOKEN, or the variables for S3",
    "tasks": "set GIT_TOKEN, or the variables for S3",
    "rows.shared_files": "set GIT_TOKEN, or the variables for S3",
    "tracking.uri": "set MLFLOW_TRACKING_URI or MLFLOW_TRACKING_PASSWORD",
    "engine.url": "set LORIMER_ENGINE_KEY",
    "engine.arguments": "vLLM gets this process's variables, so set HF_TOKEN or the like",
    "writer.url": "name its variable in writer.api_key_env",
    "reward.judge.url": "name its variable in reward.judge.api_key_env",
    "warm_start.teacher.url": "name its variable in warm_start.teacher.api_key_env",
    **dict.fromkeys(
        (
            "writer.api_key_env",
            "reward.judge.api_key_env",
            "warm_start.teacher.api_key_env",
            "webhook.url_env",
        ),
        "put it in an environment variable, and give that variable's name",
    ),
}


@dataclass(frozen=True)
class ConfigOrigin:
    """A config's origin says where its values came from, so that a message can point to the right place."""

    source: str
    overridden_keys: frozenset[str]
    overrides_name: str

    def error_at(self, key: str, problem: object) -> InputError:
        is_overridden = any(f"{name}.".startswith(f"{key}.") for name in self.overridden_keys)
        note = f" (from {self.overrides_name})" if is_overridden else ""
        return InputError(f"{self.source}: {key}{note}: {problem}")


@dataclass(frozen=True)
class LoadedConfig:
    """A loaded config is a valid config that remembers its origin, for mistakes that are found later."""

    config: Config
    origin: ConfigOrigin

    def error_at(self, key: str, problem: object) -> InputError:
        return self.origin.error_at(key, problem)


def load_config(path: Path, overrides: Sequence[str] = (), overrides_name: str = "settings") -> LoadedConfig:
    """Read and validate a TOML file, with overrides."""
    return build_config(read_config_values(path), str(path), overrides, overrides_name)


def read_config_values(path: Path) -> dict[str, Any]:
    """Return a TOML file's values, not yet validated, with its relative paths taken from its folder."""
    values = parse_toml(read_text(path, input_limits.SETTINGS_BYTES), str(path))
    _resolve_relative_paths(values, path.parent)
    return values


def build_config(
    values: dict[str, Any], source: str, overrides: Sequence[str] = (), overrides_name: str = "settings"
) -> LoadedConfig:
    """Apply overrides to `values` in place, and validate the result. `source` names it in messages."""
    overridden_keys = frozenset(_apply_override(values, override, overrides_name) for override in overrides)
    origin = ConfigOrigin(source, overridden_keys, overrides_name)

    # This is not one of Config's validators, because a stored config must open whatever it holds.
    for key, value in flatten_settings(values).items():
        secret_kind = detect_secret_in_setting(value)
        if secret_kind:
            remedy = _SECRET_REMEDIES.get(key, "pass it in an environment variable")
            raise origin.error_at(key, explain_secret_refusal(secret_kind, remedy))

    try:
        return LoadedConfig(Config.model_validate(values), origin)
    except ValidationError as error:
        key, problem = pick_first_problem(error)
        raise origin.error_at(key, _explain_problem(key, problem)) from error


def parse_overrides(overrides: Sequence[str], overrides_name: str = "settings") -> dict[str, Any]:
    """Return only the overrides' values, nested by section and not validated."""
    values: dict[str, Any] = {}
    for override in overrides:
        _apply_override(values, override, overrides_name)
    return values


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn sections into dotted keys. A table with the user's own keys stays whole, as they may hold dots."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = prefix + name
        is_section = isinstance(value, dict) and get_origin(_list_key_types().get(key)) is not dict
        if is_section:
            flat |= flatten_settings(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def _resolve_relative_paths(values: dict[str, Any], folder: Path) -> None:
    """Take each relative path from the config file's folder, if something of that name is there."""
    for key in ("model", "tasks", "continue_from"):
        value = values.get(key)
        if isinstance(value, str) and value not in ("", BUILTIN) and (folder / value).exists():
            values[key] = str(folder / value)

    rows = values.get("rows")
    shared_files = rows.get("shared_files") if isinstance(rows, dict) else None
    if isinstance(shared_files, str) and shared_files and (folder / shared_files).exists():
        values["rows"]["shared_files"] = str(folder / shared_files)

    reward = values.get("reward")
    function = reward.get("function") if isinstance(reward, dict) else None
    if isinstance(function, str) and (folder / split_function(function.strip())[0]).is_file():
        values["reward"]["function"] = str(folder / function.strip())

    harness = values.get("harness")
    if not isinstance(harness, dict):
        return
    for key in ("train", "held_out"):
        if isinstance(harness.get(key), list):
            harness[key] = [_resolve_recipe_path(name, folder) for name in harness[key]]
    space = harness.get("space")
    if isinstance(space, str) and (folder / space).is_file():
        harness["space"] = str(folder / space)


def _resolve_recipe_path(name: object, folder: Path) -> object:
    if not isinstance(name, str):
        return name
    # A profile may follow the file's name, as in `mine.toml:compact`.
    file_name = re.match(r".+\.(toml|py)", name, re.I)
    if file_name and (folder / file_name[0]).is_file():
        return str(folder / name)
    return name


@cache
def _list_key_types(model: type[BaseModel] = Config, prefix: str = "") -> dict[str, Any]:
    """Return the type of every section and key, by its dotted name."""
    types: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        types[prefix + name] = field.annotation
        if isinstance(field.default, BaseModel):
            types |= _list_key_types(type(field.default), f"{prefix}{name}.")
    return types


def _apply_override(values: dict[str, Any], override: str, overrides_name: str) -> str:
    """Set one `KEY=VALUE` in `values`, and return its key."""
    key, equals_sign, text = (part.strip() for part in override.partition("="))
    if not key or not equals_sign:
        raise InputError(
            f"{overrides_name} {override}: write it as key=value, like rounds=3 or train.steps=10"
        )

    *sections, name = key.split(".")
    table = values
    for section in sections:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise InputError(f"{overrides_name} {key}: {section} is not a section")
    table[name] = _read_value(text, _list_key_types().get(key))
    return key


def _read_value(text: str, key_type: Any) -> Any:
    """Read an override's value. A shell has often removed its quotes, so the key's type decides doubts."""
    value = _parse_literal(text)
    if _accepts_list(key_type) and isinstance(value, str):
        return [word.strip() for word in value.strip("[]").split(",") if word.strip()]
    if _accepts_text(key_type) and not isinstance(value, str):
        return text
    return value


def _parse_literal(text: str) -> Any:
    """Parse a TOML value, or a table in JSON as a pipeline's form holds it. Anything else stays text."""
    with suppress(InputError):
        return parse_toml(f"value = {text}", "an override")["value"]
    if text.startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text


def _accepts_list(key_type: Any) -> bool:
    return get_origin(key_type) is list or any(_accepts_list(member) for member in get_args(key_type))


def _accepts_text(key_type: Any) -> bool:
    if get_origin(key_type) in (list, dict):
        return False
    return key_type is str or any(_accepts_text(member) for member in get_args(key_type))


def _explain_problem(key: str, problem: Mapping[str, Any]) -> str:
    if problem["type"] == "extra_forbidden":
        return f"unknown key; {_suggest_key(key)}"
    if problem["type"] == "model_type":
        return f"this is a section: write [{key}] with its keys below"
    return explain_value(problem)


def _suggest_key(key: str) -> str:
    """Suggest a key of the same name in another section, or else a similar name in the same section."""
    section, _, name = key.rpartition(".")
    if key.startswith("cluster.roles."):
        nested_fields = {"tolerations": Toleration.model_fields, "volumes": Volume.model_fields}
        return suggest(name, nested_fields.get(section.rpartition(".")[2], Role.model_fields))

    same_name = []
    siblings = []
    for other_key in _list_key_types():
        other_section, _, other_name = other_key.rpartition(".")
        if other_name == name:
            same_name.append(other_key)
        if other_section == section:
            siblings.append(other_name)
    if same_name:
        return f"did you mean {' or '.join(same_name)}?"
    return suggest(name, siblings)
