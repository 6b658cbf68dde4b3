"""This module calls a model within limits on concurrency, on rates and on the tokens in all.

The task writer and the judge both use it.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from lorimer.core.images import Image
from lorimer.gateway.conversation import Message, Request
from lorimer.gateway.external import ExternalReply
from lorimer.gateway.settings import MeteredEndpointConfig

_BYTES_PER_TOKEN = 3
_TOKENS_PER_MESSAGE = 8
_MIN_USEFUL_REPLY_TOKENS = 256
_PIXELS_PER_TOKEN = 750
# Providers charge a minimum for a small image, and scale a large one down.
_MIN_IMAGE_TOKENS = 256
_MAX_IMAGE_TOKENS = 2500

# This function sends one request to a model.
Ask = Callable[[Request], Awaitable[ExternalReply]]


class BudgetSpent(Exception):
    """What is left of `token_budget` does not cover a call. The caller decides what that ends."""


def estimate_tokens(text: str) -> int:
    """Estimate the tokens of a message. The estimate is on the high side for most tokenizers."""
    return len(text.encode(errors="replace")) // _BYTES_PER_TOKEN + _TOKENS_PER_MESSAGE


def estimate_image_tokens(image: Image) -> int:
    """Estimate the tokens of an image. Models differ in this far more than they do for text."""
    tokens = image.width * image.height // _PIXELS_PER_TOKEN
    return min(max(tokens, _MIN_IMAGE_TOKENS), _MAX_IMAGE_TOKENS)


class MeteredModel:
    """A MeteredModel keeps the calls of one event loop within the limits of its settings."""

    def __init__(self, ask: Ask, config: MeteredEndpointConfig, spent_tokens: int = 0) -> None:
        self._ask = ask
        self._max_tokens = config.max_tokens
        self._slots = asyncio.Semaphore(config.concurrency)
        self._budget = _TokenBudget(config.token_budget - spent_tokens if config.token_budget else math.inf)
        self._rate_limiter = _RateLimiter(config.requests_per_minute, config.tokens_per_minute)

    async def call(self, messages: list[Message]) -> ExternalReply:
        """Return the model's reply. Its counts of tokens are estimated if the model gave none."""
        prompt_tokens = sum(estimate_tokens(message.content) for message in messages)
        prompt_tokens += sum(estimate_image_tokens(image) for message in messages for image in message.images)
        async with self._slots:
            reply_tokens = await self._budget.reserve(prompt_tokens, self._max_tokens)
            reserved_tokens = prompt_tokens + reply_tokens
            try:
                await self._rate_limiter.acquire(reserved_tokens)
                reply = await self._ask(Request(messages, max_tokens=reply_tokens))

                input_tokens = reply.input_tokens or prompt_tokens
                output_tokens = reply.output_tokens or estimate_tokens(reply.message.content)
                self._budget.spend(input_tokens + output_tokens)
                self._rate_limiter.correct(input_tokens + output_tokens - reserved_tokens)
                return replace(reply, input_tokens=input_tokens, output_tokens=output_tokens)
            finally:
                self._budget.release(reserved_tokens)

    def deduct(self, tokens: int) -> None:
        """Take tokens from the budget that were spent elsewhere."""
        self._budget.spend(tokens)


class _TokenBudget:
    """This class keeps concurrent calls within a budget, by reserving the most that each could take."""

    def __init__(self, tokens_left: float) -> None:
        self._tokens_left = tokens_left
        self._reserved = 0
        self._released = asyncio.Event()

    async def reserve(self, prompt_tokens: int, max_reply_tokens: int) -> int:
        """Reserve a prompt and the longest reply that the budget allows, and return that reply's length.

        If a full reply might not fit, it first waits to see what the calls under way really cost.
        """
        while self._reserved and self._tokens_left - self._reserved < prompt_tokens + max_reply_tokens:
            self._released.clear()
            await self._released.wait()
        reply_tokens = int(min(max_reply_tokens, self._tokens_left - prompt_tokens))
        if reply_tokens < min(max_reply_tokens, _MIN_USEFUL_REPLY_TOKENS):
            raise BudgetSpent
        self._reserved += prompt_tokens + reply_tokens
        return reply_tokens

    def spend(self, tokens: int) -> None:
        self._tokens_left -= tokens

    def release(self, reserved_tokens: int) -> None:
        self._reserved -= reserved_tokens
        self._released.set()


class _RateLimiter:
    """This class spreads calls evenly over each minute."""

    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self._seconds_per_request = 60 / requests_per_minute if requests_per_minute else 0
        self._seconds_per_token = 60 / tokens_per_minute if tokens_per_minute else 0
        # These are the times at which each limit allows the next call.
        self._next_by_requests = 0.0
        self._next_by_tokens = 0.0

    async def acquire(self, tokens: int) -> None:
        """Wait until both limits allow a call, and count one of this many tokens."""
        # It sleeps for at most a second at a time, because `correct` may bring the next call forward.
        while (wait := max(self._next_by_requests, self._next_by_tokens) - time.monotonic()) > 0:
            await asyncio.sleep(min(wait, 1))
        now = time.monotonic()
        self._next_by_requests = now + self._seconds_per_request
        self._next_by_tokens = now + tokens * self._seconds_per_token

    def correct(self, extra_tokens: int) -> None:
        """Allow for a call that took this many more tokens than it acquired, or fewer if negative."""
        self._next_by_tokens += extra_tokens * self._seconds_per_token
