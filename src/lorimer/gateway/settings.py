"""How a config names a model behind a chat API."""

import re
from typing import Any, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    model_validator,
)

from lorimer.core.section import (
    Concurrency,
    Count,
    Section,
    TokenCount,
)


class EndpointConfig(Section):
    url: str = ""
    """Like `http://host:8000/v1`."""
    model: str = ""
    """Its name there."""
    api: Literal["openai", "anthropic"] = "openai"
    """`"openai"` for Chat Completions, or `"anthropic"` for Messages."""
    api_key_env: str | None = None
    """The environment variable that holds its key."""
    max_tokens: TokenCount = 4096
    """Its longest reply, hidden reasoning included."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if bool(self.url) != bool(self.model):
            raise ValueError("an endpoint needs both url and model")
        if self.url and not re.match(r"https?://\w|https?://\[", self.url):
            raise ValueError("url should be like http://host:8000/v1")
        if re.match(r"https?://[^/]*@", self.url):
            raise ValueError("url is stored with the run, so it cannot hold a password; use api_key_env")
        if self.api_key_env and not re.fullmatch(r"[A-Za-z_]\w*", self.api_key_env):
            raise ValueError("api_key_env is the name of an environment variable, never the key itself")
        return self


_CACHE_TOKENS = 16384


class EpisodeConfig(Section):
    max_turns: Count = 12
    """Replies that may call a tool; plans, checks and summaries are extra, except under a black-box
    harness."""
    max_calls: Count | None = None
    """A [budget](gateway.md#budgets) on model calls."""
    max_tokens: TokenCount | None = None
    """A budget on sampled tokens."""
    max_seconds: PositiveFloat | None = None
    """A budget on time, less the waits for the model. Default: the task's."""
    reply_tokens: TokenCount = 256
    """The longest reply."""
    context_tokens: TokenCount = 4096
    """The longest conversation; lowered to the model's own limit."""
    temperature: float = Field(default=1.0, ge=0.01)
    """For training and evaluation alike. There is no top-p or top-k, which would make the trainer's
    logprobs wrong."""
    thinking: bool | None = None
    """True or false, for a model whose chat template has `enable_thinking`. Default: the template's."""
    fenced_fallback: bool = False
    """Accept a model whose own [tool format](gateway.md#tool-formats) Lorimer cannot read, and ask it for
    fenced blocks instead."""
    concurrency: Concurrency = 64
    """Episodes at once."""
    cache_tokens: TokenCount = _CACHE_TOKENS
    """Size of the embedded engine's prefix cache; calls wait when it is full. Default: 16384, or one
    context."""

    def clamp_context(self, longest: int | None) -> int:
        """`longest` is the model's own limit."""
        return min(self.context_tokens, longest or self.context_tokens)

    @model_validator(mode="before")
    @classmethod
    def _cache_holds_a_context(cls, values: Any) -> Any:
        context = values.get("context_tokens") if isinstance(values, dict) else None
        context = int(context) if isinstance(context, str) and context.isdecimal() else context
        return (
            {"cache_tokens": context, **values}
            if isinstance(context, int) and context > _CACHE_TOKENS
            else values
        )

    @model_validator(mode="after")
    def _sizes_nest(self) -> Self:
        if not self.reply_tokens < self.context_tokens <= self.cache_tokens:
            raise ValueError("reply_tokens must be below context_tokens, and that at most cache_tokens")
        return self
