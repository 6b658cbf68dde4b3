"""This module reads a user's file of levels and factors. docs/reference/scaling.md has the format."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from lorimer.core import input_limits
from lorimer.core.errors import InputError
from lorimer.core.section import explain_value, pick_first_problem
from lorimer.core.text import decode_strictly, parse_toml
from lorimer.core.wording import suggest
from lorimer.harness.whitebox.options import AgentOptions, ExtraTool
from lorimer.harness.whitebox.space import (
    ADDITIVE_OPTIONS,
    BUILT_IN_LEVELS,
    FACTOR_TITLES,
    OPTIONS_BY_FACTOR,
    HarnessSpace,
    Level,
    parse_level_name,
)
from lorimer.harness.whitebox.tools import RESERVED_NAMES, ToolSet
from lorimer.store.locations import read_file

_FORMAT = 1


def read_space(path: str | None) -> HarnessSpace:
    """Return the built-in levels, together with those in the file at `path` if one is given."""
    if path is None:
        return HarnessSpace()
    text = decode_strictly(read_file(path, input_limits.SETTINGS_BYTES), path)
    sections = parse_toml(text, path)
    try:
        return _build_space(sections)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _build_space(sections: dict[str, Any]) -> HarnessSpace:
    version = sections.pop("format", _FORMAT)
    if version != _FORMAT:
        raise InputError(f"format: this Lorimer reads format {_FORMAT}, not {version!r}")
    if not sections:
        raise InputError("it holds no level; write each as a section, like [S3]")

    levels: dict[str, Level] = {}
    titles: dict[str, str] = {}
    for header, values in sections.items():
        name = _parse_header(header, values, levels)
        factor = name[0]
        about = str(values.pop("about", ""))
        title = values.pop("factor", None)
        if title is not None and factor not in FACTOR_TITLES:
            titles[factor] = str(title)
        levels[name] = Level(about=about, traits=_validate_options(name, values))

    space = HarnessSpace(added=levels, added_titles=titles)
    _check_each_option_has_one_factor(levels)
    _check_levels_differ(space)
    _check_tool_names(levels)
    return space


def _parse_header(header: str, values: object, earlier_levels: Mapping[str, Level]) -> str:
    """Return the name of the level that a section defines."""
    level = parse_level_name(header)
    if level is None or not isinstance(values, dict):
        raise InputError(f"{header}: write each level as a section named by a letter and a number, like [S3]")
    factor, number = level
    name = f"{factor}{number}"
    if name in BUILT_IN_LEVELS:
        raise InputError(f"{name} is built in; number further levels of {factor} from {factor}3")
    if number == 0:
        raise InputError(f"{name} is the harness without this factor; number its levels from {factor}1")
    if name in earlier_levels:
        raise InputError(f"{name} is there twice")
    return name


def _validate_options(name: str, values: dict[str, Any]) -> dict[str, Any]:
    """Return the options that a level sets, or raise InputError with the key at fault."""
    try:
        return AgentOptions.model_validate(values).model_dump(exclude_unset=True)
    except ValidationError as error:
        key, problem = pick_first_problem(error)
        if problem["type"] != "extra_forbidden":
            location = f"{name}.{key}" if key else name
            raise InputError(f"{location}: {explain_value(problem)}") from error
        is_in_extra_tool = len(problem["loc"]) > 1
        level_keys = [*AgentOptions.model_fields, "about", "factor"]
        valid_keys = ExtraTool.model_fields if is_in_extra_tool else level_keys
        raise InputError(f"{name}.{key}: unknown key; {suggest(problem['loc'][-1], valid_keys)}") from error


def _check_each_option_has_one_factor(levels: Mapping[str, Level]) -> None:
    """Refuse a level that sets another factor's option. A free option goes to the first factor to set it."""
    factor_by_option = {option: factor for factor, options in OPTIONS_BY_FACTOR.items() for option in options}
    for name, level in levels.items():
        factor = name[0]
        for option in level.traits:
            if option in ADDITIVE_OPTIONS:
                continue
            owner = factor_by_option.setdefault(option, factor)
            if owner != factor:
                raise InputError(
                    f"{name}.{option}: that belongs to the factor {owner}, and a level changes "
                    f"its own factor only; make it a level of {owner}"
                )


def _check_levels_differ(space: HarnessSpace) -> None:
    for factor, numbers in space.factors.items():
        name_by_options: dict[str, str] = {}
        for number in numbers:
            name = f"{factor}{number}"
            options = AgentOptions.model_validate(space.levels[name].traits).model_dump_json()
            if options in name_by_options:
                raise InputError(f"{name} changes nothing: it is the same as {name_by_options[options]}")
            name_by_options[options] = name


def _check_tool_names(levels: Mapping[str, Level]) -> None:
    """Refuse a tool's name that could clash, within its level or with a level of another factor."""
    factor_by_tool: dict[str, str] = {}
    for name, level in levels.items():
        factor = name[0]
        options = AgentOptions.model_validate(level.traits)
        extra_names = [tool.name for tool in options.extra_tools]
        for tool in (*options.tool_names.values(), *extra_names):
            # A level of T may use the built-in names, because it never meets another level of T.
            is_reserved = factor != "T" and tool in RESERVED_NAMES
            if is_reserved or factor_by_tool.setdefault(tool, factor) != factor:
                raise InputError(f"{name}: another tool can be called {tool}; choose another name")

        distinct_tools = ToolSet(options, variant=0).tools
        chosen_names = [*options.tool_names.values(), *extra_names]
        has_repeated_name = len(set(chosen_names)) < len(chosen_names)
        if has_repeated_name or len(distinct_tools) < len(options.tools) + len(extra_names):
            raise InputError(f"{name}: two of its tools have the same name")
