"""The config's [builtin] section."""

from typing import Annotated

from pydantic import (
    AfterValidator,
    Field,
)

from lorimer.core.section import (
    Count,
    Section,
    deduplicate,
)
from lorimer.core.wording import suggest
from lorimer.tasks.builtin.families import FAMILIES
from lorimer.tasks.builtin.families.base import MAX_BREADTH, MAX_DEPTH

BUILTIN = "builtin"


def _family_name(name: str) -> str:
    if name not in FAMILIES:
        raise ValueError(f"unknown family {name!r}; {suggest(name, FAMILIES)}")
    return name


_Families = Annotated[list[Annotated[str, AfterValidator(_family_name)]], AfterValidator(deduplicate)]


class BuiltinConfig(Section):
    families: _Families = Field(default=list(FAMILIES), min_length=1)
    """The [families](tasks.md#built-in-families) to draw on. Default: all 16."""
    count: Count = 144
    """Seed tasks to train on."""
    held_out: Count = 144
    """Tasks to evaluate on."""
    max_depth: int = Field(default=MAX_DEPTH, ge=0, le=MAX_DEPTH)
    """The greatest depth, 0 to 2, of seeds, held-out tasks and rewrites."""
    max_breadth: int = Field(default=MAX_BREADTH, ge=0, le=MAX_BREADTH)
    """Their greatest breadth, 0 to 2."""
