"""The config's [curriculum] section."""

from typing import Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)

from lorimer.core.section import (
    CountOrZero,
    Section,
)
from lorimer.curriculum.actions import Method


class CurriculumConfig(Section):
    method: Method = "posterior"
    """`"posterior"`, `"paper"`, or a [baseline](curriculum.md#methods)."""
    probes: CountOrZero = 4
    """Episodes that measure a seed or a rewrite, on average."""
    half_life_steps: PositiveFloat = 10
    """Optimizer steps after which an episode says half as much about a pass rate."""
    select: CountOrZero | None = None
    """The most tasks to rewrite each round; 0 turns rewriting off. Default: all."""
    retire_share: float = Field(default=0.25, ge=0, lt=1)
    """The most tasks that may sit a round out."""
    cover: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """Least numbers of tasks by skill, like `{ git = 4 }`."""

    @model_validator(mode="after")
    def _cover_is_heeded(self) -> Self:
        if self.cover and self.method not in ("posterior", "paper"):
            raise ValueError(f"{self.method} takes no notice of skills, so it cannot have a cover")
        return self
