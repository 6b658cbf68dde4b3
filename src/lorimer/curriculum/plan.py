"""This module defines what the curriculum is given (candidates), and what it decides (a solution)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from lorimer.core.records import Record
from lorimer.core.records.tasks import PassRate
from lorimer.curriculum.actions import Action, Change, Direction


@dataclass(frozen=True)
class RewriteOffer:
    """An offer describes one rewrite that the writer is able to make."""

    skills: frozenset[str]  # the skills that the rewrite is sure to have
    optional: frozenset[str] = frozenset()  # skills that the writer can add if the plan asks for them
    cost: float = 0  # the tokens that the writer expects to spend


@dataclass(frozen=True)
class Candidate:
    """A candidate is a task that the plan may keep, retire or rewrite. The paper calls it a seed."""

    task: str
    rate: PassRate
    skills: frozenset[str]
    offers: Mapping[Action, RewriteOffer]
    apparent_difficulty: tuple[int, ...] = ()  # easy-to-hard sorts by this, which needs no episodes


class Choice(Record):
    """A choice is what the plan does with one task, and why."""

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
        """The action that the writer must carry out, or None if the task is kept or retired."""
        if self.action == "keep" or self.action == "retire" or self.direction is None:
            return None
        return Action(self.action, self.direction)


class Solution(Record):
    """A solution holds the choices of one plan, and their total score."""

    objective: float
    choices: list[Choice]
    shifts: dict[str, float] = Field(default_factory=dict)
    """The fitted effect of each action on a pass rate. Only the posterior method fits them."""
