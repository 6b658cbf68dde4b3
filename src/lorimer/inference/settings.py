"""The config's [episode] and [engine] sections."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lorimer.core import input_limits
from lorimer.core.section import AtOnce, Count, Section, Tokens

_CACHE_TOKENS = 16384


def _engine_url(url: str) -> str:
    if not all(re.match(r"https?://[\w\[]", one.strip()) for one in url.split(",")):
        raise ValueError("it should be like http://host:8000, with commas between replicas")
    return url


class EpisodeConfig(Section):
    max_turns: Count = 12
    """Replies that may call a tool; plans, checks and summaries are extra, except under a black-box
    harness."""
    max_calls: Count | None = None
    """A [budget](gateway.md#budgets) on model calls."""
    max_tokens: Tokens | None = None
    """A budget on sampled tokens."""
    max_seconds: PositiveFloat | None = None
    """A budget on time, less the waits for the model. Default: the task's."""
    reply_tokens: Tokens = 256
    """The longest reply."""
    context_tokens: Tokens = 4096
    """The longest conversation; lowered to the model's own limit."""
    temperature: float = Field(default=1.0, ge=0.01)
    """For training and evaluation alike. There is no top-p or top-k, which would make the trainer's
    logprobs wrong."""
    thinking: bool | None = None
    """True or false, for a model whose chat template has `enable_thinking`. Default: the template's."""
    fenced_fallback: bool = False
    """Accept a model whose own [tool format](gateway.md#tool-formats) Lorimer cannot read, and ask it for
    fenced blocks instead."""
    concurrency: AtOnce = 64
    """Episodes at once."""
    cache_tokens: Tokens = _CACHE_TOKENS
    """Size of the embedded engine's prefix cache; calls wait when it is full. Default: 16384, or one
    context."""

    def context_within(self, longest: int | None) -> int:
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


class EngineConfig(Section):
    url: Annotated[str, AfterValidator(_engine_url)] | None = None
    """Model servers of your own, with commas between."""
    kind: Literal["embedded", "vllm"] | None = None
    """`"vllm"` with GPUs, `"embedded"` without. Default: by `engine.gpus`."""
    gpus: int = Field(default=0, ge=0, le=input_limits.AT_ONCE)
    """Each replica's GPUs; vLLM's tensor parallelism."""
    replicas: AtOnce = 1
    """Servers that share the episodes."""
    gpu_share: float = Field(default=0.9, gt=0, le=1)
    """How much of each GPU's memory vLLM takes."""
    memory_mb: PositiveInt = 4096
    """The memory that its pod requests."""
    arguments: list[str] = Field(default_factory=list)
    """More words for `vllm serve`. Keys go in its variables, such as `HF_TOKEN`."""

    @property
    def is_vllm(self) -> bool:
        return self.kind == "vllm" if self.kind else bool(self.gpus)
