"""This module reads a recipe file.

A recipe is built up in layers, of which the later ones win: the built-in recipe that the file `extends`, that
recipe's profile, the file's own keys, and the file's profile. A Python file can stand for a recipe too.
"""

import hashlib
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import ValidationError

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.core.redaction import detect_secret, explain_secret_refusal, flatten_setting
from lorimer.core.section import explain_value, pick_first_problem
from lorimer.core.text import decode, decode_strictly, parse_toml
from lorimer.core.wording import suggest
from lorimer.harness.recipes.install import Install
from lorimer.harness.recipes.python_agent import describe_python_agent, is_python_agent
from lorimer.harness.recipes.recipe import STOCK, Recipe, RecipeMcpServer
from lorimer.store.locations import make_absolute, read_file

BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parent / "built_in").glob("*.toml"))}
_PACKAGE_VERSION = re.compile(r"(?<=.)[@=<>].*")
_SECRET_REMEDY = "name a variable in secrets, and write it as ${NAME}"
_INSTALL_SECRET_REMEDY = "put it in your own settings for pip or npm"

_Values = dict[str, Any]


def read_recipe(path: str, profile: str) -> Recipe:
    """Return one profile of a recipe file, or raise InputError with the key at fault."""
    values, profiles = _read_values_and_profiles(path)
    parent_profiles: _Values = {}
    parent = values.pop("extends", None)
    if parent is not None:
        if not isinstance(parent, str) or parent not in BUILT_IN:
            raise InputError(f"{path}: extends: {suggest(str(parent), BUILT_IN)}")
        parent_values, parent_profiles = _read_values_and_profiles(str(BUILT_IN[parent]))
        _reconcile_installs(parent_values, values)
        parent_values = _merge(parent_values, parent_profiles.get(profile, {}))
        values = _merge(parent_values, values)

    profile_names = dict.fromkeys([STOCK, *parent_profiles, *profiles])
    if profile not in profile_names:
        file_name = PurePosixPath(path).name
        raise InputError(f"{file_name} has no profile {profile!r}; {suggest(profile, profile_names)}")
    values = _merge(values, profiles.get(profile, {}))
    values = _inline_copied_files(values, path)
    values = _hash_wheels(values, path)
    _refuse_secrets(values, path)

    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        key, problem = pick_first_problem(error)
        raise InputError(f"{path}: {key}: {_explain_problem(problem)}") from error


def list_recipe_files(path: str, profile: str) -> list[str]:
    """Return the copied files and the wheels of a valid recipe, relative to its folder."""
    values, profiles = _read_values_and_profiles(path)
    values = _merge(values, profiles.get(profile, {}))
    names = [*values.get("copy", {}).values(), *values.get("install", {}).get("wheels", ())]
    return [posixpath.normpath(name) for name in names]


def _read_values_and_profiles(path: str) -> tuple[_Values, _Values]:
    text = decode_strictly(read_file(path, input_limits.SETTINGS_BYTES), path)
    if is_python_agent(path):
        defaults, own_values = describe_python_agent(text, path)
        _reconcile_installs(defaults, own_values)
        values = _merge(defaults, own_values)
    else:
        values = parse_toml(text, path)
    profiles = values.pop("profiles", {})
    if not isinstance(profiles, dict) or not all(isinstance(table, dict) for table in profiles.values()):
        raise InputError(f"{path}: profiles: write each as a section, like [profiles.compact]")
    return values, profiles


def _merge(base: _Values, overrides: Mapping[str, Any]) -> _Values:
    """Return `base` with `overrides` on top. Tables are merged one level deep, and other keys replaced."""
    merged = dict(base)
    for key, value in overrides.items():
        are_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = base[key] | value if are_tables else value
    return merged


def _reconcile_installs(parent_values: _Values, values: _Values) -> None:
    """Edit both layers, so that a file's image replaces its parent's packages and its packages join them."""
    install = values.get("install")
    if not isinstance(install, dict):
        return
    if "image" in install:
        del parent_values["install"]
        return
    for installer, inherited in parent_values["install"].items():
        if isinstance(install.get(installer), list):
            install[installer] = _combine_packages(inherited, install[installer])


def _combine_packages(inherited: list[str], own: list[object]) -> list[object]:
    """Return both lists of packages. Another version of an inherited package takes its place."""
    own_names = {_PACKAGE_VERSION.sub("", str(package)) for package in own}
    kept = [package for package in inherited if _PACKAGE_VERSION.sub("", package) not in own_names]
    return [*kept, *own]


def _inline_copied_files(values: _Values, path: str) -> _Values:
    """Turn the `copy` table into entries of `files`, so that the recipe needs those files no longer."""
    copies = values.pop("copy", {})
    if not isinstance(copies, dict):
        raise InputError(
            f'{path}: copy: write it as a section, with lines like "settings.json" = "ours.json"'
        )
    for name, source in copies.items():
        data = read_file(_locate_beside_recipe(source, path, "copy"), input_limits.TEXT_BYTES)
        if len(data) > input_limits.SETTINGS_BYTES or "\0" in decode(data):
            raise InputError(
                f"{path}: copy: {source} is not text of up to 1 MiB; put it in a wheel or an image"
            )
        values = _merge(values, {"files": {name: decode_strictly(data, source)}})
    return values


def _hash_wheels(values: _Values, path: str) -> _Values:
    """Replace each name in `install.wheels` with the wheel's location and hash."""
    install = values.get("install")
    if not (isinstance(install, dict) and isinstance(install.get("wheels"), list)):
        return values
    locations = [_locate_beside_recipe(name, path, "install.wheels") for name in install["wheels"]]
    wheels = [
        {"location": location, "sha256": hashlib.sha256(read_file(location)).hexdigest()}
        for location in locations
    ]
    return _merge(values, {"install": {"wheels": wheels}})


def _locate_beside_recipe(name: object, path: str, key: str) -> str:
    if not isinstance(name, str) or posixpath.normpath(name).startswith(("/", "..", "~")):
        raise InputError(f"{path}: {key}: {name!r} should be a file in or below the recipe's folder")
    return posixpath.join(posixpath.dirname(make_absolute(path)), posixpath.normpath(name))


def _refuse_secrets(values: _Values, path: str) -> None:
    """Raise InputError if a value looks like a secret, because a run stores a copy of each recipe."""
    for key, value in values.items():
        kind = detect_secret(flatten_setting(value))
        if kind:
            remedy = _INSTALL_SECRET_REMEDY if key == "install" else _SECRET_REMEDY
            raise InputError(f"{path}: {key}: {explain_secret_refusal(kind, remedy)}")


def _explain_problem(problem: Mapping[str, Any]) -> str:
    if problem["type"] != "extra_forbidden":
        return explain_value(problem)
    keys_by_table = {"install": Install.model_fields, "mcp_servers": RecipeMcpServer.model_fields}
    top_level_keys = [*Recipe.model_fields, "extends", "copy", "profiles"]
    valid_keys = keys_by_table.get(problem["loc"][0], top_level_keys)
    return f"unknown key; {suggest(problem['loc'][-1], valid_keys)}"
