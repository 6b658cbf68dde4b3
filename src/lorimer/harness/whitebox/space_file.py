"""Reading a user's file of levels and factors. docs/reference/scaling.md has the format."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.core.section import explain_value, pick_first_problem
from lorimer.core.text import decode_strictly, parse_toml
from lorimer.core.wording import suggest
from lorimer.harness.whitebox.options import AgentOptions, ExtraTool
from lorimer.harness.whitebox.space import ADDITIVE, LEVELS, OWNED, TITLES, HarnessSpace, Level, split_level
from lorimer.harness.whitebox.tools import RESERVED_NAMES, ToolSet
from lorimer.store.locations import read_file

_FORMAT = 1


def read_space(path: str | None) -> HarnessSpace:
    if path is None:
        return HarnessSpace()
    sections = parse_toml(decode_strictly(read_file(path, input_limits.SETTINGS_BYTES), path), path)
    try:
        return _space_of(sections)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _space_of(sections: dict[str, Any]) -> HarnessSpace:
    if (version := sections.pop("format", _FORMAT)) != _FORMAT:
        raise InputError(f"format: this Lorimer reads format {_FORMAT}, not {version!r}")
    if not sections:
        raise InputError("it holds no level; write each as a section, like [S3]")
    added: dict[str, Level] = {}
    titles: dict[str, str] = {}
    for header, keys in sections.items():
        name = _level_name(header, keys, added)
        about, title = str(keys.pop("about", "")), keys.pop("factor", None)
        if title is not None and name[0] not in TITLES:
            titles[name[0]] = str(title)
        added[name] = Level(about=about, traits=_checked_traits(name, keys))
    space = HarnessSpace(added=added, added_titles=titles)
    _check_owners(added)
    _check_distinct(space)
    _check_tool_names(added)
    return space


def _level_name(header: str, keys: object, earlier: Mapping[str, Level]) -> str:
    level = split_level(header)
    if level is None or not isinstance(keys, dict):
        raise InputError(f"{header}: write each level as a section named by a letter and a number, like [S3]")
    factor, number = level
    name = f"{factor}{number}"
    if name in LEVELS:
        raise InputError(f"{name} is built in; number further levels of {factor} from {factor}3")
    if number == 0:
        raise InputError(f"{name} is the harness without this factor; number its levels from {factor}1")
    if name in earlier:
        raise InputError(f"{name} is there twice")
    return name


def _checked_traits(name: str, keys: dict[str, Any]) -> dict[str, Any]:
    try:
        return AgentOptions.model_validate(keys).model_dump(exclude_unset=True)
    except ValidationError as error:
        key, first = pick_first_problem(error)
        if first["type"] == "extra_forbidden":
            known = (
                ExtraTool.model_fields
                if len(first["loc"]) > 1
                else [*AgentOptions.model_fields, "about", "factor"]
            )
            raise InputError(f"{name}.{key}: unknown key; {suggest(first['loc'][-1], known)}") from error
        raise InputError(f"{'.'.join(filter(None, [name, key]))}: {explain_value(first)}") from error


def _check_owners(added: Mapping[str, Level]) -> None:
    owners = {key: factor for factor, keys in OWNED.items() for key in keys}
    for name, level in added.items():
        for key in level.traits:
            if key not in ADDITIVE and owners.setdefault(key, name[0]) != name[0]:
                raise InputError(
                    f"{name}.{key}: that belongs to the factor {owners[key]}, and a level changes "
                    f"its own factor only; make it a level of {owners[key]}"
                )


def _check_distinct(space: HarnessSpace) -> None:
    for factor, numbers in space.factors.items():
        met: dict[str, str] = {}
        for name in (f"{factor}{number}" for number in numbers):
            traits = AgentOptions.model_validate(space.levels[name].traits).model_dump_json()
            if met.setdefault(traits, name) != name:
                raise InputError(f"{name} changes nothing: it is the same as {met[traits]}")


def _check_tool_names(added: Mapping[str, Level]) -> None:
    """Levels of different factors meet in one harness, where no two tools may share a name."""
    owners: dict[str, str] = {}
    for name, level in added.items():
        traits = AgentOptions.model_validate(level.traits)
        extra = [tool.name for tool in traits.extra_tools]
        is_crowded = len(ToolSet(traits, 0).tools) < len(traits.tools) + len(extra)
        for tool in (*traits.tool_names.values(), *extra):
            is_reserved = name[0] != "T" and tool in RESERVED_NAMES
            if is_reserved or owners.setdefault(tool, name[0]) != name[0]:
                raise InputError(f"{name}: another tool can be called {tool}; choose another name")
        if is_crowded:
            raise InputError(f"{name}: two of its tools have the same name")
