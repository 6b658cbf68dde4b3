"""This module defines the config's [engine] section, and the other values that a model server needs."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt

from lorimer.core import input_limits
from lorimer.core.section import Concurrency, Section

# This environment variable holds the key of a model server.
KEY_VARIABLE = "LORIMER_ENGINE_KEY"


def _check_urls(urls: str) -> str:
    if not all(re.match(r"https?://[\w\[]", url.strip()) for url in urls.split(",")):
        raise ValueError("it should be like http://host:8000, with commas between replicas")
    return urls


class EngineConfig(Section):
    """These settings say which model servers sample the episodes."""

    url: Annotated[str, AfterValidator(_check_urls)] | None = None
    """The run uses your own model servers at these addresses, which are separated by commas."""
    kind: Literal["embedded", "vllm"] | None = None
    """This engine samples the tokens. Default: `"vllm"` if `engine.gpus` is set, or else
    `"embedded"`."""
    gpus: int = Field(default=0, ge=0, le=input_limits.CONCURRENCY)
    """Each replica gets this many GPUs, which vLLM uses for tensor parallelism."""
    replicas: Concurrency = 1
    """This many model servers share the episodes."""
    gpu_share: float = Field(default=0.9, gt=0, le=1)
    """vLLM takes this share of each GPU's memory."""
    memory_mb: PositiveInt = 4096
    """A model server's pod requests this much memory."""
    arguments: list[str] = Field(default_factory=list)
    """These arguments are added to `vllm serve`. Put keys in its environment variables instead, such as
    `HF_TOKEN`."""

    @property
    def is_vllm(self) -> bool:
        return self.kind == "vllm" if self.kind else bool(self.gpus)


@dataclass(frozen=True)
class BackendOptions:
    """BackendOptions holds the few values from [episode] and [train] that a model server's backend needs."""

    context_tokens: int
    cache_tokens: int
    temperature: float
    precision: Literal["float32", "bfloat16"] | None
    lora_rank: int | None
    returns_routing: bool = False
    max_images: int = 0

    def clamp_context(self, model_limit: int | None) -> int:
        """Return `context_tokens`, lowered to the model's own limit if it has one."""
        return min(self.context_tokens, model_limit or self.context_tokens)
