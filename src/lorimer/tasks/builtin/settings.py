"""This module defines the `[builtin]` section of the config."""

from typing import Annotated

from pydantic import AfterValidator, Field

from lorimer.core.section import Count, Section, deduplicate
from lorimer.core.wording import suggest
from lorimer.tasks.builtin.families import FAMILIES
from lorimer.tasks.builtin.families.base import MAX_BREADTH, MAX_DEPTH

# The value of the config's `tasks` that selects the built-in tasks.
BUILTIN = "builtin"


def _check_family_name(name: str) -> str:
    if name not in FAMILIES:
        raise ValueError(f"unknown family {name!r}; {suggest(name, FAMILIES)}")
    return name


_Families = Annotated[list[Annotated[str, AfterValidator(_check_family_name)]], AfterValidator(deduplicate)]


class BuiltinConfig(Section):
    """These settings choose the built-in tasks that a run generates."""

    families: _Families = Field(default=list(FAMILIES), min_length=1)
    """Tasks are drawn from these [families](tasks.md#built-in-families). The default is all 16."""
    count: Count = 144
    """A run generates this many seed tasks to train on."""
    held_out: Count = 144
    """A run generates this many held-out tasks to evaluate on."""
    max_depth: int = Field(default=MAX_DEPTH, ge=0, le=MAX_DEPTH)
    """Seed tasks, held-out tasks and rewrites have at most this depth (difficulty), from 0 to 2."""
    max_breadth: int = Field(default=MAX_BREADTH, ge=0, le=MAX_BREADTH)
    """Those tasks have at most this breadth (number of follow-up requirements), from 0 to 2."""
