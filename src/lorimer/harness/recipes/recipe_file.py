"""Reading a recipe: what it extends, its profile, and the files beside it."""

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
from lorimer.harness.recipes.recipe import STOCK, Install, McpServer, Recipe
from lorimer.store.locations import make_absolute, read_file

BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parent / "built_in").glob("*.toml"))}
_PACKAGE_VERSION = re.compile(r"(?<=.)[@=<>].*")
_FOR_A_SECRET = "name a variable in secrets, and write it as ${NAME}"
_FOR_A_PACKAGES_SECRET = "put it in your own settings for pip or npm"


def read_recipe(path: str, profile: str) -> Recipe:
    values, profiles = _layers(path)
    inherited: dict[str, Any] = {}
    if (parent := values.pop("extends", None)) is not None:
        if not isinstance(parent, str) or parent not in BUILT_IN:
            raise InputError(f"{path}: extends: {suggest(str(parent), BUILT_IN)}")
        base, inherited = _layers(str(BUILT_IN[parent]))
        if isinstance(values.get("install"), dict) and "image" in values["install"]:
            del base["install"]
        elif isinstance(own := values.get("install"), dict):
            own |= {
                kind: _added(theirs, own[kind])
                for kind, theirs in base["install"].items()
                if isinstance(own.get(kind), list)
            }
        values = _merged(_merged(base, inherited.get(profile, {})), values)
    if profile not in (known := dict.fromkeys([STOCK, *inherited, *profiles])):
        raise InputError(f"{PurePosixPath(path).name} has no profile {profile!r}; {suggest(profile, known)}")
    values = _with_neighbours(_merged(values, profiles.get(profile, {})), path)
    _refuse_secrets(values, path)
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        key, first = pick_first_problem(error)
        raise InputError(f"{path}: {key}: {_explain(first)}") from error


def list_recipe_files(path: str, profile: str) -> list[str]:
    """The files that go with a recipe which has been read, relative to its folder."""
    values, profiles = _layers(path)
    values = _merged(values, profiles.get(profile, {}))
    return list(
        map(
            posixpath.normpath,
            [*values.get("copy", {}).values(), *values.get("install", {}).get("wheels", ())],
        )
    )


def _refuse_secrets(values: Mapping[str, Any], path: str) -> None:
    for key, value in values.items():
        kind = detect_secret(flatten_setting(value))
        if kind:
            remedy = _FOR_A_PACKAGES_SECRET if key == "install" else _FOR_A_SECRET
            raise InputError(f"{path}: {key}: {explain_secret_refusal(kind, remedy)}")


def _layers(path: str) -> tuple[dict[str, Any], dict[str, Any]]:
    values = parse_toml(decode_strictly(read_file(path, input_limits.SETTINGS_BYTES), path), path)
    profiles = values.pop("profiles", {})
    if not isinstance(profiles, dict) or not all(isinstance(one, dict) for one in profiles.values()):
        raise InputError(f"{path}: profiles: write each as a section, like [profiles.compact]")
    return values, profiles


def _merged(under: dict[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Tables are merged, and other keys replaced."""
    return under | {
        key: under[key] | value if isinstance(value, dict) and isinstance(under.get(key), dict) else value
        for key, value in over.items()
    }


def _added(packages: list[str], more: list[object]) -> list[object]:
    """Another version of a package takes its place."""
    names = {_PACKAGE_VERSION.sub("", str(one)) for one in more}
    return [*(one for one in packages if _PACKAGE_VERSION.sub("", one) not in names), *more]


def _with_neighbours(values: dict[str, Any], path: str) -> dict[str, Any]:
    def beside(name: object, key: str) -> str:
        if not isinstance(name, str) or posixpath.normpath(name).startswith(("/", "..", "~")):
            raise InputError(f"{path}: {key}: {name!r} should be a file in or below the recipe's folder")
        return posixpath.join(posixpath.dirname(make_absolute(path)), posixpath.normpath(name))

    if not isinstance(copies := values.pop("copy", {}), dict):
        raise InputError(
            f'{path}: copy: write it as a section, with lines like "settings.json" = "ours.json"'
        )
    for name, source in copies.items():
        data = read_file(beside(source, "copy"), input_limits.TEXT_BYTES)
        if len(data) > input_limits.SETTINGS_BYTES or "\0" in decode(data):
            raise InputError(
                f"{path}: copy: {source} is not text of up to 1 MiB; put it in a wheel or an image"
            )
        values = _merged(values, {"files": {name: decode_strictly(data, source)}})
    if isinstance(install := values.get("install"), dict) and isinstance(install.get("wheels"), list):
        places = [beside(name, "install.wheels") for name in install["wheels"]]
        wheels = [{"location": one, "sha256": hashlib.sha256(read_file(one)).hexdigest()} for one in places]
        values = _merged(values, {"install": {"wheels": wheels}})
    return values


def _explain(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "extra_forbidden":
        inner = {"install": Install.model_fields, "mcp_servers": McpServer.model_fields}
        known = inner.get(problem["loc"][0], [*Recipe.model_fields, "extends", "copy", "profiles"])
        return f"unknown key; {suggest(problem['loc'][-1], known)}"
    return explain_value(problem)
