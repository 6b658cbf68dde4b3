"""This module defines the protocol that every engine implements."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from lorimer.core.images import PromptImage
from lorimer.core.routing import Routing

# Lorimer's servers give the model that they sample from this name.
MODEL_NAME = "policy"


@dataclass(frozen=True)
class Sampling:
    """Sampling holds the parameters for sampling one reply.

    There is no top-p or top-k, because the trainer's logprobs must be those of the distribution sampled.
    """

    max_tokens: int
    temperature: float
    seed: int
    episode: int = 0
    """Calls with the same value go to the same replica, which has their prefix cached."""
    routing_start: int | None = None
    """This asks for the reply's `routing`, from this position of the prompt on. An engine may ignore it."""
    images: tuple[PromptImage, ...] = ()
    """These are the prompt's images, in its order. Only an engine that `takes_images` gets any."""


@dataclass(frozen=True)
class Generation:
    """A Generation is one sampled reply."""

    tokens: list[int]
    """These are the token ids, including the stop token if one was sampled."""
    logprobs: list[float]
    """This is each token's logprob, after temperature."""
    versions: list[int] = field(default_factory=list)
    """This is the weight version that sampled each token. It is empty if the engine does not know."""
    cache_queries: int = field(default=0, compare=False)
    """The engine looked for this many prompt tokens in its prefix cache. It is 0 if it does not say."""
    cache_hits: int = field(default=0, compare=False)
    """The engine found this many of them there, and so did not compute them."""
    routing: Routing | None = field(default=None, compare=False)
    """These are the experts that a mixture of experts chose, as [tokens, layers, experts per token]. The rows
    start at `Sampling.routing_start`, and end before the reply's last token, which the model has not read."""


class Engine(Protocol):
    """An Engine samples tokens. It is called for many episodes at once.

    An engine that reads `Sampling.images` says so with an attribute, `takes_images = True`.
    """

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
        """Continue a prompt until a stop token or `sampling.max_tokens`."""
