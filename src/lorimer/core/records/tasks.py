"""This module defines what a run records of its tasks and harnesses."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from lorimer.core.credentials import hide_credentials
from lorimer.core.records import Record

SplitName = Literal["train", "held-out"]
ROW_DIGEST_PREFIX = "row-"


class PassRate(Record):
    """A PassRate sums a task's attempts and rewards. Old episodes weigh less, so both may be fractions."""

    attempts: float = 0
    reward_sum: float = 0.0

    def __add__(self, other: "PassRate") -> "PassRate":
        return PassRate(
            attempts=self.attempts + other.attempts, reward_sum=self.reward_sum + other.reward_sum
        )

    def __mul__(self, weight: float) -> "PassRate":
        return PassRate(attempts=self.attempts * weight, reward_sum=self.reward_sum * weight)

    @property
    def mean(self) -> float | None:
        return self.reward_sum / self.attempts if self.attempts else None


class PoolTask(Record):
    """A PoolTask is a task that has passed the gate. Its folder, or its row, is stored under its digest.

    For a rewrite, `seeds` are the digests of the seed tasks that went into it, its main one first. A task is
    `verified` if it has an oracle.
    """

    name: str
    digest: str
    family: str | None = None
    look_first: bool = False  # the agent must explore, because the instruction does not say everything
    parent: str | None = None
    seeds: list[str] = Field(default_factory=list)
    verified: bool = True

    @property
    def is_row(self) -> bool:
        return self.digest.startswith(ROW_DIGEST_PREFIX)

    @property
    def roots(self) -> list[str]:
        """The digests of the seed tasks that this task comes from. A seed task is its own root."""
        return self.seeds or [self.digest]


class HarnessBuild(Record):
    """A HarnessBuild says exactly which version of a harness ran. Only a black-box harness has a profile."""

    # It lists a recipe's packages, whose addresses could hold a password in release 0.1.0.
    version: Annotated[str, AfterValidator(hide_credentials)]
    profile: str | None = None


class SkippedTask(Record):
    """A SkippedTask is a task that a run left out, with the reasons."""

    name: str
    problems: list[str]
