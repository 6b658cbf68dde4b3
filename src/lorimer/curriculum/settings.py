"""This module defines the config's [curriculum] section."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from lorimer.core.section import CountOrZero, Section
from lorimer.curriculum.actions import Method


class CurriculumConfig(Section):
    """These settings decide how each round's rewrites are planned."""

    method: Method = "posterior"
    """The plan is made by this method: `"posterior"`, `"paper"`, or a [baseline](curriculum.md#methods)."""
    probes: CountOrZero = 4
    """This many episodes, on average, measure the pass rate of each seed task and each new rewrite.
    Unless you set it, [a large set of rows](tasks.md#tasks-without-tests) is not probed."""
    half_life_steps: PositiveFloat = 10
    """An episode counts half as much towards a pass rate after this many optimizer steps."""
    select: CountOrZero | None = None
    """At most this many tasks are rewritten in a round, so 0 turns rewriting off. Default: all."""
    retire_share: float = Field(default=0.25, ge=0, lt=1)
    """At most this share of the tasks is left out of a round's training."""
    cover: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """The pool must hold at least this many tasks with each skill, like `{ git = 4 }`."""

    @model_validator(mode="after")
    def _check_method_uses_cover(self) -> Self:
        if self.cover and self.method not in ("posterior", "paper"):
            raise ValueError(f"{self.method} takes no notice of skills, so it cannot have a cover")
        return self
