"""What the curriculum is given, and what it decides."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from lorimer.core.records import PassRate, Record
from lorimer.curriculum.actions import Action, Change, Direction


@dataclass(frozen=True)
class RewriteOffer:
    """A rewrite that a writer can make, with the skills that it would have and those that it could add."""

    skills: frozenset[str]
    optional: frozenset[str] = frozenset()
    cost: float = 0


@dataclass(frozen=True)
class Candidate:
    task: str
    rate: PassRate
    skills: frozenset[str]
    offers: Mapping[Action, RewriteOffer]
    looks: tuple[int, ...] = ()  # how hard, before anyone has played it


class Choice(Record):
    task: str
    action: Change | Literal["keep", "retire"]
    direction: Direction | None
    score: float
    pass_rate: float | None
    predicted_pass_rate: float
    added_skills: list[str]
    reason: str = ""

    @property
    def rewrite(self) -> Action | None:
        if self.action == "keep" or self.action == "retire" or self.direction is None:
            return None
        return Action(self.action, self.direction)


class Solution(Record):
    """`shifts` are the fitted effects, by action."""

    objective: float
    choices: list[Choice]
    shifts: dict[str, float] = Field(default_factory=dict)
