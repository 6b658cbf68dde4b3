"""The writer's calls: within its limits, and each stored, so that none is paid for twice."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from lorimer.core.errors import InfrastructureError, TaskError
from lorimer.core.records import Document, ModelUsage
from lorimer.gateway.conversation import Message, Request
from lorimer.gateway.external import ExternalReply
from lorimer.store.base import Store
from lorimer.store.documents import load, load_if_exists, save
from lorimer.synthesis.settings import WriterConfig

CALLS = "writer-calls"
_BYTES_A_TOKEN = 3
_SHORTEST_USEFUL_REPLY = 256

Ask = Callable[[Request], Awaitable[ExternalReply]]


class StoredCall(Document):
    text: str
    is_cut: bool
    input_tokens: int
    output_tokens: int


def estimated_tokens(text: str) -> int:
    """On the high side, for most tokenizers."""
    return len(text.encode(errors="replace")) // _BYTES_A_TOKEN + 8


def count_spent_tokens(store: Store) -> int:
    calls = [
        load(store, f"{CALLS}/{name}", StoredCall) for name in store.names(CALLS) if name.endswith(".json")
    ]
    return sum(call.input_tokens + call.output_tokens for call in calls)


def spending_on(calls: Sequence[StoredCall], config: WriterConfig) -> ModelUsage:
    read, written = [call.input_tokens for call in calls], [call.output_tokens for call in calls]
    cost = (sum(read) * config.input_price + sum(written) * config.output_price) / 1e6
    return ModelUsage(calls=len(read), input_tokens=sum(read), output_tokens=sum(written), cost=cost)


class WriterClient:
    """`used` are the calls that it has given out, stored ones included."""

    def __init__(self, ask: Ask, config: WriterConfig, store: Store) -> None:
        self.used: list[StoredCall] = []
        self.failure: InfrastructureError | None = None
        self._ask, self._config, self._store = ask, config, store
        self._slots, self._settled = asyncio.Semaphore(config.concurrency), asyncio.Event()
        self._left = config.token_budget - count_spent_tokens(store) if config.token_budget else float("inf")
        self._reserved = 0
        self._requests_free = self._tokens_free = 0.0  # when each limit allows the next call

    async def call(self, key: str, messages: list[Message]) -> StoredCall:
        """`key` stands for the request, since the gate's words in it may differ from one time to the next."""
        place = f"{CALLS}/{key}.json"
        if (call := await asyncio.to_thread(load_if_exists, self._store, place, StoredCall)) is None:
            async with self._slots:
                call = await self._pay_for(messages)
                save(self._store, place, call)  # with no await before it, so an interrupt cannot lose it
        self.used.append(call)
        return call

    async def _pay_for(self, messages: list[Message]) -> StoredCall:
        prompt = sum(estimated_tokens(message.content) for message in messages)
        reply = await self._reserve(prompt)
        try:
            await self._wait_for_turn(prompt + reply)
            if self.failure:
                raise self.failure
            answer = await self._ask(Request(messages, max_tokens=reply))
            text = answer.message.content
            read, written = answer.input_tokens or prompt, answer.output_tokens or estimated_tokens(text)
            self._left -= read + written
            self._tokens_free += self._seconds_for(read + written - prompt - reply)
            return StoredCall(text=text, is_cut=answer.is_cut, input_tokens=read, output_tokens=written)
        except InfrastructureError as error:
            self.failure = error
            raise
        finally:
            self._reserved -= prompt + reply
            self._settled.set()

    async def _reserve(self, prompt: int) -> int:
        """The longest reply that the budget allows, once it is clear what the calls under way have cost."""
        longest = self._config.max_tokens
        while self._reserved and self._left - self._reserved < prompt + longest:
            self._settled.clear()
            await self._settled.wait()
        reply = int(min(longest, self._left - prompt))
        if reply < min(longest, _SHORTEST_USEFUL_REPLY):
            raise TaskError("writer.token_budget is spent")
        self._reserved += prompt + reply
        return reply

    async def _wait_for_turn(self, tokens: int) -> None:
        """Calls are spread over the minute. Each counts as its longest, until its real length is known."""
        while (wait := max(self._requests_free, self._tokens_free) - time.monotonic()) > 0:
            await asyncio.sleep(min(wait, 1))
        now, rate = time.monotonic(), self._config.requests_per_minute
        self._requests_free = now + (60 / rate if rate else 0)
        self._tokens_free = now + self._seconds_for(tokens)

    def _seconds_for(self, tokens: int) -> float:
        return 60 * tokens / self._config.tokens_per_minute if self._config.tokens_per_minute else 0
