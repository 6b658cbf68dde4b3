"""The config's [episode] and [engine] sections."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    Field,
    PositiveInt,
)

from lorimer.core import input_limits
from lorimer.core.section import Concurrency, Section

KEY_VARIABLE = "LORIMER_ENGINE_KEY"


def _engine_url(url: str) -> str:
    if not all(re.match(r"https?://[\w\[]", one.strip()) for one in url.split(",")):
        raise ValueError("it should be like http://host:8000, with commas between replicas")
    return url


class EngineConfig(Section):
    url: Annotated[str, AfterValidator(_engine_url)] | None = None
    """Model servers of your own, with commas between."""
    kind: Literal["embedded", "vllm"] | None = None
    """`"vllm"` with GPUs, `"embedded"` without. Default: by `engine.gpus`."""
    gpus: int = Field(default=0, ge=0, le=input_limits.CONCURRENCY)
    """Each replica's GPUs; vLLM's tensor parallelism."""
    replicas: Concurrency = 1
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


@dataclass(frozen=True)
class BackendOptions:
    """The few values from the config's other sections that a model server's backend needs."""

    context_tokens: int
    cache_tokens: int
    temperature: float
    precision: Literal["float32", "bfloat16"] | None
    lora_rank: int | None

    def clamp_context(self, model_limit: int | None) -> int:
        """Return `context_tokens`, lowered to the model's own limit if it has one."""
        return min(self.context_tokens, model_limit or self.context_tokens)
