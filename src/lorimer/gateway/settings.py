"""This module defines the config's [episode] section, and the sections that name an external model."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lorimer.core.section import Concurrency, Count, Section, TokenCount

_DEFAULT_CACHE_TOKENS = 16384


class EpisodeConfig(Section):
    """These settings limit each episode, and say how its replies are sampled."""

    max_turns: Count = 12
    """An episode may have this many replies that can call a tool. Plans, checks and summaries are extra,
    except under a black-box harness, where every model call counts."""
    max_calls: Count | None = None
    """An episode may make this many model calls. See [budgets](gateway.md#budgets)."""
    max_tokens: TokenCount | None = None
    """An episode may sample this many tokens in all."""
    max_seconds: PositiveFloat | None = None
    """An episode may take this many seconds, not counting its waits for the model. Default: the task's own
    timeout."""
    reply_tokens: TokenCount = 256
    """One reply may have this many tokens."""
    context_tokens: TokenCount = 4096
    """A conversation may have this many tokens. Above the model's own length, it turns on
    [YaRN](models.md#long-contexts) if the model's makers prescribe that, and is refused otherwise."""
    temperature: float = Field(default=1.0, ge=0.01)
    """Training and evaluation both sample at this temperature. There is no top-p or top-k, because they would
    make the trainer's logprobs wrong."""
    thinking: bool | None = None
    """This turns reasoning on or off, for a model whose chat template has `enable_thinking`. Default: the
    template's."""
    fenced_fallback: bool = False
    """If this is true, a model whose own [tool format](gateway.md#tool-formats) Lorimer cannot read is
    accepted, and is asked for fenced blocks instead."""
    max_images: NonNegativeInt = 100
    """A conversation may have this many [images](images.md). At 0, a vision model is given text only, and
    vLLM does not load its encoder."""
    image_edge: Annotated[int, Field(ge=32, le=65536)] | None = None
    """An image is [scaled down](images.md#size) to this many pixels on its longer side. Default: the
    model's own limit."""
    concurrency: Concurrency = 64
    """At most this many episodes run at once. They also wait for [room in the prefix
    cache](replicas.md#admission)."""
    cache_tokens: TokenCount = _DEFAULT_CACHE_TOKENS
    """The embedded engine's prefix cache holds this many tokens, and calls wait when it is full. The default
    is 16384, or `context_tokens` if that is more."""

    @property
    def is_context_chosen(self) -> bool:
        """Whether `context_tokens` was set, rather than left at its default."""
        return "context_tokens" in self.model_fields_set

    def with_context(self, context_tokens: int) -> Self:
        """Return these settings with a context of at most that many tokens, and replies that fit in it."""
        if context_tokens >= self.context_tokens:
            return self
        reply_tokens = min(self.reply_tokens, context_tokens - 1)
        return self.model_copy(update={"context_tokens": context_tokens, "reply_tokens": reply_tokens})

    def clamp_context(self, model_limit: int | None) -> int:
        """Return `context_tokens`, lowered to the model's own limit if it has one."""
        return min(self.context_tokens, model_limit or self.context_tokens)

    @model_validator(mode="before")
    @classmethod
    def _default_cache_to_context(cls, values: Any) -> Any:
        """Raise the default of `cache_tokens`, so that the cache holds at least one whole context."""
        context_tokens = values.get("context_tokens") if isinstance(values, dict) else None
        if isinstance(context_tokens, str) and context_tokens.isdecimal():
            context_tokens = int(context_tokens)
        if isinstance(context_tokens, int) and context_tokens > _DEFAULT_CACHE_TOKENS:
            return {"cache_tokens": context_tokens, **values}
        return values

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if not self.reply_tokens < self.context_tokens <= self.cache_tokens:
            raise ValueError(
                "reply_tokens must be below context_tokens, and context_tokens must be at most cache_tokens"
            )
        return self


class EndpointConfig(Section):
    """These settings name an external model behind a chat API."""

    url: str = ""
    """This is the endpoint's address, such as `http://host:8000/v1`."""
    model: str = ""
    """This is the model's name at that endpoint."""
    api: Literal["openai", "anthropic"] = "openai"
    """The endpoint speaks this API: `"openai"` for Chat Completions, or `"anthropic"` for Messages."""
    api_key_env: str | None = None
    """This environment variable holds the endpoint's key."""
    max_tokens: TokenCount = 4096
    """One reply may have this many tokens, hidden reasoning included."""
    images: bool | None = None
    """If this is true, the model is sent an episode's images. If it is false, it gets a note in place of
    each. Default: it is sent them, unless it [refuses the first](gateway.md#images-for-external-models)."""

    @model_validator(mode="after")
    def _check_endpoint(self) -> Self:
        if bool(self.url) != bool(self.model):
            raise ValueError("an endpoint needs both url and model")
        if self.url and not re.match(r"https?://\w|https?://\[", self.url):
            raise ValueError("url should be like http://host:8000/v1")
        if re.match(r"https?://[^/]*@", self.url):
            raise ValueError("url is stored with the run, so it cannot hold a password; use api_key_env")
        if self.api_key_env and not re.fullmatch(r"[A-Za-z_]\w*", self.api_key_env):
            raise ValueError("api_key_env is the name of an environment variable, never the key itself")
        return self


class MeteredEndpointConfig(EndpointConfig):
    """These settings name an external model, and limit how much it is used."""

    concurrency: Concurrency = 4
    """At most this many calls run at once."""
    requests_per_minute: PositiveFloat | None = None
    """At most this many calls start in a minute."""
    tokens_per_minute: PositiveFloat | None = None
    """Calls use at most this many input and output tokens in a minute."""
    token_budget: PositiveInt | None = None
    """The whole run may use at most this many input and output tokens."""
    input_price: NonNegativeFloat = 0
    """The cost report uses this price for a million input tokens."""
    output_price: NonNegativeFloat = 0
    """The cost report uses this price for a million output tokens."""

    def compute_cost(self, input_tokens: int, output_tokens: int) -> float:
        """Return what these tokens cost at the model's prices."""
        return (input_tokens * self.input_price + output_tokens * self.output_price) / 1e6
