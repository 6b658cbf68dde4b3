"""The engine seam."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Sampling:
    """There is no top-p or top-k: the trainer's logprobs must be those of the distribution sampled."""

    max_tokens: int
    temperature: float
    seed: int


@dataclass(frozen=True)
class Generation:
    """`tokens` includes the stop token, if one was sampled. `logprobs` are after temperature."""

    tokens: list[int]
    logprobs: list[float]


class Engine(Protocol):
    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation: ...
