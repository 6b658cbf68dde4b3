"""The engine seam."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

MODEL_NAME = "policy"


@dataclass(frozen=True)
class Sampling:
    """There is no top-p or top-k: the trainer's logprobs must be those of the distribution sampled."""

    max_tokens: int
    temperature: float
    seed: int
    episode: int = 0  # calls with the same one go to the same replica, which has their prefix


@dataclass(frozen=True)
class Generation:
    """`tokens` includes the stop token, if one was sampled. `logprobs` are after temperature.

    `versions` are those of the weights that sampled each token, if the engine knows them.
    """

    tokens: list[int]
    logprobs: list[float]
    versions: list[int] = field(default_factory=list)


class Engine(Protocol):
    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation: ...
