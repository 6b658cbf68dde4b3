"""This module calls the writing model within its rate limits and token budget.

Every reply is stored as it arrives, so that a resumed run pays for no call twice.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from lorimer.core.errors import InfrastructureError, TaskError
from lorimer.core.records import Document, ModelUsage
from lorimer.gateway.conversation import Message, Request
from lorimer.gateway.external import ExternalReply
from lorimer.store.base import Store
from lorimer.store.documents import load, load_if_exists, save
from lorimer.synthesis.settings import WriterConfig

CALLS = "writer-calls"  # the folder of the store that holds the replies
_BYTES_PER_TOKEN = 3
_TOKENS_PER_MESSAGE = 8
_MIN_USEFUL_REPLY_TOKENS = 256

# This function sends one request to a model. `backends.py` makes them.
Ask = Callable[[Request], Awaitable[ExternalReply]]


class StoredCall(Document):
    """A stored call holds one reply of the writing model, and the tokens that it took."""

    text: str
    is_cut: bool
    """Whether the limit on tokens truncated the reply."""
    input_tokens: int
    output_tokens: int


def estimate_tokens(text: str) -> int:
    """Estimate the tokens of a message. The estimate is on the high side for most tokenizers."""
    return len(text.encode(errors="replace")) // _BYTES_PER_TOKEN + _TOKENS_PER_MESSAGE


def count_spent_tokens(store: Store) -> int:
    """Return the input and output tokens of all the calls in a store."""
    names = [name for name in store.names(CALLS) if name.endswith(".json")]
    calls = [load(store, f"{CALLS}/{name}", StoredCall) for name in names]
    return sum(call.input_tokens + call.output_tokens for call in calls)


class WriterClient:
    """A client makes the calls of one stage. Once the model has failed, it makes no further call."""

    def __init__(self, ask: Ask, config: WriterConfig, store: Store) -> None:
        self.failure: InfrastructureError | None = None
        self._ask = ask
        self._config = config
        self._store = store
        self._calls: list[StoredCall] = []
        self._slots = asyncio.Semaphore(config.concurrency)
        self._budget = _TokenBudget(
            config.token_budget - count_spent_tokens(store) if config.token_budget else math.inf
        )
        self._rate_limiter = _RateLimiter(config.requests_per_minute, config.tokens_per_minute)

    @property
    def usage(self) -> ModelUsage:
        """The tokens and cost of the calls that it has returned, including those found in the store."""
        input_tokens = sum(call.input_tokens for call in self._calls)
        output_tokens = sum(call.output_tokens for call in self._calls)
        cost = (input_tokens * self._config.input_price + output_tokens * self._config.output_price) / 1e6
        return ModelUsage(
            calls=len(self._calls), input_tokens=input_tokens, output_tokens=output_tokens, cost=cost
        )

    async def call(self, key: str, messages: list[Message]) -> StoredCall:
        """Return the reply that is stored under `key`, or else ask the model and store its reply.

        The key is not a hash of the messages, because the gate's output in them may differ from run to run.
        """
        store_key = f"{CALLS}/{key}.json"
        call = await asyncio.to_thread(load_if_exists, self._store, store_key, StoredCall)
        if call is None:
            async with self._slots:
                call = await self._call_model(messages)
                # Nothing is awaited between the reply and this line, so an interrupt cannot lose the reply.
                save(self._store, store_key, call)
        self._calls.append(call)
        return call

    async def _call_model(self, messages: list[Message]) -> StoredCall:
        prompt_tokens = sum(estimate_tokens(message.content) for message in messages)
        reply_tokens = await self._budget.reserve(prompt_tokens, self._config.max_tokens)
        reserved_tokens = prompt_tokens + reply_tokens
        try:
            await self._rate_limiter.acquire(reserved_tokens)
            if self.failure:
                raise self.failure
            reply = await self._ask(Request(messages, max_tokens=reply_tokens))

            text = reply.message.content
            input_tokens = reply.input_tokens or prompt_tokens
            output_tokens = reply.output_tokens or estimate_tokens(text)
            self._budget.spend(input_tokens + output_tokens)
            self._rate_limiter.correct(input_tokens + output_tokens - reserved_tokens)
            return StoredCall(
                text=text, is_cut=reply.is_cut, input_tokens=input_tokens, output_tokens=output_tokens
            )
        except InfrastructureError as error:
            self.failure = error
            raise
        finally:
            self._budget.release(reserved_tokens)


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
            raise TaskError("writer.token_budget is spent")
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
