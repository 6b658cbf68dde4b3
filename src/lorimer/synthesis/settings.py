"""The config's [writer] section."""

from dataclasses import dataclass
from typing import Self

from pydantic import (
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lorimer.core.section import (
    Concurrency,
    Count,
    TokenCount,
)
from lorimer.curriculum.settings import CurriculumConfig
from lorimer.gateway.settings import EndpointConfig, EpisodeConfig
from lorimer.tasks.builtin.settings import BuiltinConfig


class WriterConfig(EndpointConfig):
    policy: bool = False
    """Write with the model in training, within `episode.context_tokens`."""
    max_tokens: TokenCount = 8192
    """Its longest reply."""
    attempts: Count = 3
    """Replies for one rewrite, repairs included."""
    concurrency: Concurrency = 4
    """Calls at once."""
    requests_per_minute: PositiveFloat | None = None
    """A rate limit."""
    tokens_per_minute: PositiveFloat | None = None
    """A rate limit, on tokens in and out."""
    token_budget: PositiveInt | None = None
    """Tokens in and out, for the whole run."""
    input_price: NonNegativeFloat = 0
    """Of a million tokens in, for the cost report."""
    output_price: NonNegativeFloat = 0
    """Of a million tokens out."""

    @property
    def is_model(self) -> bool:
        return bool(self.url or self.policy)

    @model_validator(mode="after")
    def _is_one_model(self) -> Self:
        if self.url and self.policy:
            raise ValueError("it is either the policy or the model at url")
        return self


@dataclass(frozen=True)
class SynthesisSettings:
    """These are all the settings that decide how tasks are rewritten."""

    writer: WriterConfig
    curriculum: CurriculumConfig
    builtin: BuiltinConfig
    episode: EpisodeConfig
    seed: int
    model: str  # the policy's name, which is part of the key of a stored call when the policy writes
    builds_for_writer: bool  # whether a cluster may build an image from commands that a model wrote
