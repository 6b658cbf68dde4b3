"""The white-box harnesses: each is one level of every factor, named like S0T1O2C0W1.

A user's factor is off at level 0, and a name leaves it out there. So a name means the same harness
in every space.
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
    """`traits` are those in which it differs from level 0."""

    about: str = ""
    traits: dict[str, Any] = Field(default_factory=dict)


TITLES = {"S": "system prompt", "T": "tools", "O": "observations", "C": "context", "W": "workflow"}
# One factor alone sets each trait, so that changing a factor changes nothing else.
OWNED = {
    "S": ("system_prompt",),
    "T": ("tools", "tool_style", "tool_names"),
    "O": ("observation", "escape"),
    "C": ("kept_turns", "compact_every", "summary_request", "summary_file"),
    "W": ("plan_request", "check_every", "check_request"),
}
# Except for these, where each factor adds its own part.
ADDITIVE = ("system_note", "reminder", "extra_tools")


def _level(about: str, **traits: Any) -> Level:
    return Level(about=about, traits=traits)


_WITH_DISTRACTORS = ["bash", "read", "write", "edit", "wait", "ping"]
_PLAN_REQUEST = "First give a short plan."

LEVELS = {
    "S0": _level("a direct role"),
    "S1": _level(
        "a product setting",
        system_prompt="Welcome to Acme Shell Pro! "
        "Our assistant calls one tool per reply and says Done when finished.",
    ),
    "S2": _level(
        "a story",
        system_prompt="You are a wizard in a tower of files. "
        "Cast one tool per reply, and cry Done when the quest ends.",
    ),
    "T0": _level("original names"),
    "T1": _level("aliases, and useless tools", tools=_WITH_DISTRACTORS, tool_style="aliases"),
    "T2": _level("opaque ids, and useless tools", tools=_WITH_DISTRACTORS, tool_style="opaque"),
    "O0": _level("raw output"),
    "O1": _level("job metadata", observation="[worker job=${step} status=${exit_code}]\n${output}\n[end]"),
    "O2": _level(
        "XML",
        observation='<result tool="${tool}" exit="${exit_code}" pid="${pid}" time="${seconds}s">'
        "${output}</result>",
        escape="xml",
    ),
    "C0": _level("the whole history"),
    "C1": _level("a summary and 5 turns", kept_turns=5),
    "C2": _level("3 turns, and notes in a file", kept_turns=3, summary_file="/tmp/notes"),
    "W0": _level("free"),
    "W1": _level("plan first", plan_request=_PLAN_REQUEST),
    "W2": _level("plan first, and a check every 3 turns", plan_request=_PLAN_REQUEST, check_every=3),
}


# The levels that each factor takes.
Factors = Mapping[str, Sequence[int]]
_LEVEL = re.compile(r"([A-Z])([0-9]{1,3})")


@cache
def parse_levels(name: str) -> Mapping[str, int]:
    """Empty for what is not the name of a white-box harness."""
    text = name.strip().upper()
    found = _LEVEL.findall(text)
    levels = {factor: int(level) for factor, level in found}
    is_whole = "".join(map("".join, found)) == text and len(levels) == len(found)
    return levels if is_whole and levels.keys() >= TITLES.keys() else {}


def format_harness_name(levels: Mapping[str, int]) -> str:
    added = sorted(factor for factor, level in levels.items() if level and factor not in TITLES)
    return "".join(f"{factor}{levels.get(factor, 0)}" for factor in (*TITLES, *added))


def split_level(text: str) -> tuple[str, int] | None:
    found = _LEVEL.fullmatch(text.strip().upper())
    return (found[1], int(found[2])) if found else None


def count_differing_factors(first: str, second: str) -> float:
    """How many factors differ. A black box is further from everything than any two of ours are."""
    one, other = parse_levels(first), parse_levels(second)
    if not (one and other):
        return 0 if first == second else float("inf")
    return sum(one.get(factor, 0) != other.get(factor, 0) for factor in {*one, *other})


class HarnessSpace(Record):
    """The paper's 243 harnesses, widened by a user's levels and factors."""

    added: dict[str, Level] = Field(default_factory=dict)
    added_titles: dict[str, str] = Field(default_factory=dict)

    @property
    def levels(self) -> dict[str, Level]:
        off = {f"{name[0]}0": Level(about="off") for name in self.added}
        return off | LEVELS | self.added

    @property
    def factors(self) -> dict[str, list[int]]:
        letters = [*TITLES, *sorted({name[0] for name in self.added} - TITLES.keys())]
        return {one: sorted(int(name[1:]) for name in self.levels if name[0] == one) for one in letters}

    def get_title(self, factor: str) -> str:
        return (self.added_titles | TITLES).get(factor, factor)

    def listing(self) -> str:
        return ", ".join(" ".join(f"{one}{at}" for at in own) for one, own in self.factors.items())

    def check(self, name: str) -> None:
        known = self.levels
        if unknown := [
            one for factor, at in parse_levels(name).items() if (one := f"{factor}{at}") not in known
        ]:
            raise InputError(f"unknown level {unknown[0]} in {name}; the levels are {self.listing()}")

    def describe_inactive_levels(self, names: Iterable[str], max_turns: int) -> str | None:
        used = sorted({f"{factor}{at}" for name in names for factor, at in parse_levels(name).items()})
        needs = {level: AgentOptions.model_validate(self.levels[level].traits).turns_needed for level in used}
        if not (dormant := [level for level in used if needs[level] > max_turns]):
            return None
        return (
            f"episode.max_turns is {max_turns}, too few for the compaction or checks of "
            f"{', '.join(dormant)}, so harnesses that differ only in those are alike; "
            f"with {max(needs.values())} turns, all act"
        )

    def restrict_levels(self, wanted: Sequence[str]) -> dict[str, list[int]]:
        """A factor that `wanted` mentions takes those levels only."""
        chosen: dict[str, set[int]] = {}
        for text in wanted:
            level = split_level(text)
            if level is None or level[1] not in self.factors.get(level[0], ()):
                raise InputError(f"unknown level {text!r}; the levels are {self.listing()}")
            chosen.setdefault(level[0], set()).add(level[1])
        return self.factors | {factor: sorted(own) for factor, own in chosen.items()}

    def build_options(self, name: str) -> AgentOptions:
        self.check(name)
        merged: dict[str, Any] = {}
        for factor, at in parse_levels(name).items():
            for key, value in self.levels[f"{factor}{at}"].traits.items():
                if key in ADDITIVE and key in merged:
                    value = merged[key] + value if isinstance(value, list) else f"{merged[key]}\n{value}"
                merged[key] = value
        return AgentOptions.model_validate(merged)


def _names(rows: str) -> tuple[str, ...]:
    return tuple(format_harness_name(dict(zip(TITLES, map(int, row), strict=True))) for row in rows.split())


# From Harness Scaling (arXiv 2610.29458). The first is an orthogonal array of strength 2.
TRAIN_HARNESSES = _names(
    "00000 01111 02222 10011 11122 12200 20102 21210 22021 "
    "00221 01002 02110 10120 11201 12012 20212 21020 22101"
)
HELD_OUT_HARNESSES = _names(
    "02112 21120 01022 22001 01201 10021 00012 00101 02220 "
    "10110 10222 11000 12102 12211 20200 21112 21221 22010"
)
