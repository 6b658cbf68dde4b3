"""This module defines the config's `[reward.judge]` section."""

from typing import Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from lorimer.core.section import Concurrency, Count, TokenCount
from lorimer.gateway.settings import MeteredEndpointConfig

# These decide how a judge is reached, how fast and at what cost, but not what it says.
OPERATING_KEYS = (
    "url",
    "api_key_env",
    "attempts",
    "concurrency",
    "requests_per_minute",
    "tokens_per_minute",
    "token_budget",
    "input_price",
    "output_price",
)
_MIN_PROMPT_TOKENS = 1024


class JudgeConfig(MeteredEndpointConfig):
    """These settings name a [model that scores each episode](rewards.md#a-judge) by a rubric."""

    rubric: str = ""
    """This tells the judge what makes an episode good. `{{answer}}` stands for the row's field `answer`."""
    context_tokens: TokenCount = 32768
    """The judge's prompt and reply may have this many tokens together. A longer transcript is
    [shortened](rewards.md#long-transcripts)."""
    max_images: PositiveInt = 4
    """The judge is shown at most this many of an episode's [images](rewards.md#images)."""
    temperature: NonNegativeFloat = 0
    """The judge samples at this temperature. Set it to 1 for a model that accepts no other."""
    attempts: Count = 3
    """The judge is asked this many times for a verdict on one episode, before the episode is dropped."""
    concurrency: Concurrency = 16
    """At most this many calls run at once."""

    def judges_like(self, other: "JudgeConfig") -> bool:
        """Tell whether another judge is the same model at the same address, and is asked in the same way."""
        ignored = set(OPERATING_KEYS) - {"url"}
        return self.model_dump(exclude=ignored) == other.model_dump(exclude=ignored)

    @model_validator(mode="after")
    def _check_judge(self) -> Self:
        if bool(self.url) != bool(self.rubric):
            raise ValueError("a judge needs url, model and rubric")
        if self.context_tokens < self.max_tokens + _MIN_PROMPT_TOKENS:
            raise ValueError(
                f"context_tokens must leave {_MIN_PROMPT_TOKENS} tokens for the prompt beside a reply of "
                f"max_tokens ({self.max_tokens}), so raise the first or lower the second"
            )
        return self
