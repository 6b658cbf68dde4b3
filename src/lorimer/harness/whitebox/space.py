"""This module defines the white-box harnesses. Each is one level of every factor, named like S0T1O2C0W1.

The five factors come from Harness Scaling (arXiv 2610.29458). The paper does not publish its texts, so the
prompts here are Lorimer's. A user may add levels and factors. A user's factor is off at level 0, and a name
leaves it out there, so that a name means the same harness in every space.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from pydantic import Field

from lorimer.core.errors import InputError
from lorimer.core.records import Record
from lorimer.harness.whitebox.options import AgentOptions


class Level(Record):
    """A level is one setting of a factor."""

    about: str = ""
    """What results call it."""
    traits: dict[str, Any] = Field(default_factory=dict)
    """The `AgentOptions` in which it differs from level 0."""


# This maps each factor's letter to the numbers of its levels.
Factors = Mapping[str, Sequence[int]]

FACTOR_TITLES = {"S": "system prompt", "T": "tools", "O": "observations", "C": "context", "W": "workflow"}
# Only one factor may set each option, so that changing a factor changes nothing else.
OPTIONS_BY_FACTOR = {
    "S": ("system_prompt",),
    "T": ("tools", "tool_style", "tool_names"),
    "O": ("observation", "escape"),
    "C": ("kept_turns", "compact_every", "summary_request", "summary_file"),
    "W": ("plan_request", "check_every", "check_request"),
}
# These options are the exception: each factor adds its own part to them.
ADDITIVE_OPTIONS = ("system_note", "reminder", "extra_tools")

_LEVEL_NAME = re.compile(r"([A-Z])([0-9]{1,3})")


def _make_level(about: str, **options: Any) -> Level:
    return Level(about=about, traits=options)


_WITH_DISTRACTORS = ["bash", "read", "write", "edit", "wait", "ping"]
_PLAN_REQUEST = "First give a short plan."

BUILT_IN_LEVELS = {
    "S0": _make_level("a direct role"),
    "S1": _make_level(
        "a product setting",
        system_prompt="Welcome to Acme Shell Pro! "
        "Our assistant calls one tool per reply and says Done when finished.",
    ),
    "S2": _make_level(
        "a story",
        system_prompt="You are a wizard in a tower of files. "
        "Cast one tool per reply, and cry Done when the quest ends.",
    ),
    "T0": _make_level("original names"),
    "T1": _make_level("aliases, and useless tools", tools=_WITH_DISTRACTORS, tool_style="aliases"),
    "T2": _make_level("opaque ids, and useless tools", tools=_WITH_DISTRACTORS, tool_style="opaque"),
    "O0": _make_level("raw output"),
    "O1": _make_level(
        "job metadata", observation="[worker job=${step} status=${exit_code}]\n${output}\n[end]"
    ),
    "O2": _make_level(
        "XML",
        observation='<result tool="${tool}" exit="${exit_code}" pid="${pid}" time="${seconds}s">'
        "${output}</result>",
        escape="xml",
    ),
    "C0": _make_level("the whole history"),
    "C1": _make_level("a summary and 5 turns", kept_turns=5),
    "C2": _make_level("3 turns, and notes in a file", kept_turns=3, summary_file="/tmp/notes"),
    "W0": _make_level("free"),
    "W1": _make_level("plan first", plan_request=_PLAN_REQUEST),
    "W2": _make_level("plan first, and a check every 3 turns", plan_request=_PLAN_REQUEST, check_every=3),
}


@cache
def parse_levels(name: str) -> Mapping[str, int]:
    """Return each factor's level in a harness's name. The result is empty unless it is a white-box name."""
    text = name.strip().upper()
    parts = _LEVEL_NAME.findall(text)
    levels = {factor: int(number) for factor, number in parts}
    has_only_levels = "".join(factor + number for factor, number in parts) == text
    has_each_factor_once = len(levels) == len(parts) and levels.keys() >= FACTOR_TITLES.keys()
    return levels if has_only_levels and has_each_factor_once else {}


def parse_level_name(text: str) -> tuple[str, int] | None:
    """Return the factor and the number of a level's name such as S3, or None for any other text."""
    match = _LEVEL_NAME.fullmatch(text.strip().upper())
    return (match[1], int(match[2])) if match else None


def format_harness_name(levels: Mapping[str, int]) -> str:
    """Return the name of the harness with these levels. A factor that is missing is at level 0."""
    user_factors = sorted(factor for factor in levels if factor not in FACTOR_TITLES and levels[factor])
    return "".join(f"{factor}{levels.get(factor, 0)}" for factor in (*FACTOR_TITLES, *user_factors))


def count_differing_factors(first: str, second: str) -> float:
    """Return the distance between two harnesses. A black box is infinitely far from any other harness."""
    first_levels = parse_levels(first)
    second_levels = parse_levels(second)
    if not (first_levels and second_levels):
        return 0 if first == second else float("inf")
    factors = {*first_levels, *second_levels}
    return sum(first_levels.get(factor, 0) != second_levels.get(factor, 0) for factor in factors)


class HarnessSpace(Record):
    """A space holds the paper's 243 harnesses, and any more that a user's levels and factors make."""

    added: dict[str, Level] = Field(default_factory=dict)
    """The user's levels, by names such as S3."""
    added_titles: dict[str, str] = Field(default_factory=dict)
    """The titles of the user's factors, by their letters."""

    @property
    def levels(self) -> dict[str, Level]:
        """Every level by its name, including level 0 of each of the user's factors."""
        off_levels = {f"{name[0]}0": Level(about="off") for name in self.added}
        return off_levels | BUILT_IN_LEVELS | self.added

    @property
    def factors(self) -> dict[str, list[int]]:
        """The numbers of each factor's levels. The built-in factors come first."""
        user_factors = sorted({name[0] for name in self.added} - FACTOR_TITLES.keys())
        level_names = self.levels
        return {
            factor: sorted(int(name[1:]) for name in level_names if name[0] == factor)
            for factor in (*FACTOR_TITLES, *user_factors)
        }

    def get_title(self, factor: str) -> str:
        return (self.added_titles | FACTOR_TITLES).get(factor, factor)

    def format_levels(self) -> str:
        """Return all the levels for a message, like "S0 S1 S2, T0 T1 T2"."""
        groups = []
        for factor, numbers in self.factors.items():
            groups.append(" ".join(f"{factor}{number}" for number in numbers))
        return ", ".join(groups)

    def check(self, name: str) -> None:
        """Raise InputError if a harness's name has a level that this space lacks."""
        levels = self.levels
        for level in _list_level_names(name):
            if level not in levels:
                raise InputError(f"unknown level {level} in {name}; the levels are {self.format_levels()}")

    def build_options(self, name: str) -> AgentOptions:
        """Return the options of a harness, by merging those of its levels."""
        self.check(name)
        levels = self.levels
        merged: dict[str, Any] = {}
        for level in _list_level_names(name):
            for key, value in levels[level].traits.items():
                if key not in ADDITIVE_OPTIONS or key not in merged:
                    merged[key] = value
                elif isinstance(value, list):
                    merged[key] = merged[key] + value
                else:
                    merged[key] = f"{merged[key]}\n{value}"
        return AgentOptions.model_validate(merged)

    def restrict_levels(self, level_names: Sequence[str]) -> dict[str, list[int]]:
        """Return the factors, where each factor that `level_names` mentions has only those levels."""
        factors = self.factors
        chosen: dict[str, set[int]] = {}
        for text in level_names:
            factor, number = parse_level_name(text) or ("", 0)
            if number not in factors.get(factor, ()):
                raise InputError(f"unknown level {text!r}; the levels are {self.format_levels()}")
            chosen.setdefault(factor, set()).add(number)
        return factors | {factor: sorted(numbers) for factor, numbers in chosen.items()}

    def describe_inactive_levels(self, names: Iterable[str], max_turns: int) -> str | None:
        """Return a notice if episodes are too short for some level of these harnesses to have an effect."""
        used_levels = sorted({level for name in names for level in _list_level_names(name)})
        turns_needed = {
            level: AgentOptions.model_validate(self.levels[level].traits).turns_needed
            for level in used_levels
        }
        inactive = [level for level in used_levels if turns_needed[level] > max_turns]
        if not inactive:
            return None
        return (
            f"episode.max_turns is {max_turns}, too few for the compaction or checks of "
            f"{', '.join(inactive)}, so harnesses that differ only in those are alike; "
            f"with {max(turns_needed.values())} turns, all act"
        )


def _list_level_names(harness: str) -> list[str]:
    return [f"{factor}{number}" for factor, number in parse_levels(harness).items()]


def _parse_rows(rows: str) -> tuple[str, ...]:
    """Return the harnesses that rows of five digits stand for, such as S0T1O1C1W1 for 01111."""
    names = []
    for row in rows.split():
        levels = dict(zip(FACTOR_TITLES, map(int, row), strict=True))
        names.append(format_harness_name(levels))
    return tuple(names)


# These are the paper's two sets. The first is an orthogonal array of strength 2.
TRAIN_HARNESSES = _parse_rows(
    "00000 01111 02222 10011 11122 12200 20102 21210 22021 "
    "00221 01002 02110 10120 11201 12012 20212 21020 22101"
)
HELD_OUT_HARNESSES = _parse_rows(
    "02112 21120 01022 22001 01201 10021 00012 00101 02220 "
    "10110 10222 11000 12102 12211 20200 21112 21221 22010"
)
