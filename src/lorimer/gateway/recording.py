"""One episode's model calls, whoever answers them. A request that was made before gets the same reply."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from lorimer.core.records import ModelCall, ModelUsage
from lorimer.core.seeds import derive_seed
from lorimer.gateway.conversation import Message, Reply, Request
from lorimer.gateway.history import History, Place
from lorimer.gateway.settings import EpisodeConfig


@dataclass(frozen=True)
class Budget:
    """`tokens` are sampled ones. None is no limit."""

    calls: int | None = None
    tokens: int | None = None
    seconds: float | None = None

    @classmethod
    def from_config(cls, limits: EpisodeConfig) -> "Budget":
        return cls(limits.max_calls, limits.max_tokens, limits.max_seconds)


class BudgetSpent(Exception):
    """That is the policy's doing, so it is scored. The message is the episode's ending."""


class Meter:
    """The clock starts at the first call. It stands still while the engine works, which depends on load."""

    def __init__(self, budget: Budget) -> None:
        self.calls = 0
        self.tokens = 0
        self.waited_seconds = 0.0
        self._budget = budget
        self._waiting = 0
        self._seconds = self._waiting_since = 0.0
        self._running_since: float | None = None

    @property
    def is_waiting(self) -> bool:
        return self._waiting > 0

    @property
    def is_out_of_time(self) -> bool:
        return self._budget.seconds is not None and self._elapsed() >= self._budget.seconds

    def admit(self, wanted_tokens: int) -> int:
        """Count one call, and say how many tokens it may sample."""
        budget = self._budget
        if budget.calls is not None and self.calls >= budget.calls:
            raise BudgetSpent("out of calls")
        if budget.tokens is not None and self.tokens >= budget.tokens:
            raise BudgetSpent("out of tokens")
        if self.is_out_of_time:
            raise BudgetSpent("out of time")
        self.calls += 1
        return wanted_tokens if budget.tokens is None else min(wanted_tokens, budget.tokens - self.tokens)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._seconds, self._running_since = self._elapsed(), None
        if not self._waiting:
            self._waiting_since = monotonic()
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1
            if not self._waiting:
                self._running_since = monotonic()
                self.waited_seconds += self._running_since - self._waiting_since

    def _elapsed(self) -> float:
        return self._seconds + (0 if self._running_since is None else monotonic() - self._running_since)


USUAL_CHARACTERS_A_TOKEN = 4

# Writes replies in the policy's place, for a demonstration.
ReplyWriter = Callable[[Request], Awaitable[Message]]


class ContextFull(Exception):
    """The conversation leaves no room for a reply. That is the policy's doing, so it is scored."""

    def __init__(self, tokens: int, limit: int, request: Request) -> None:
        super().__init__(f"the prompt takes {tokens} tokens, but an episode's context holds {limit}")
        self.tokens, self.limit = tokens, limit
        self.has_replies = any(message.role == "assistant" for message in request.messages)


class EpisodeEnded(Exception):
    """The episode ended before the reply was ready."""


class Recording(ABC):
    def __init__(self, budget: Budget, reply_tokens: int) -> None:
        self.meter = Meter(budget)
        self._reply_tokens = reply_tokens
        self._history = History()
        self._replies: dict[Hashable, asyncio.Task[Reply]] = {}
        self._has_ended = False

    @property
    def calls(self) -> list[ModelCall]:
        """Empty where there are no token ids."""
        return []

    @property
    def relayed(self) -> ModelUsage | None:
        """What an outside model counted, in place of `calls`."""
        return None

    @property
    def transcript(self) -> list[Message]:
        """Each message once, in the order of the calls that first carried it."""
        return self._history.transcript

    async def complete(self, request: Request) -> Reply:
        """The policy's next message. A caller that gives up and asks again waits for the same one."""
        if self._has_ended:
            raise EpisodeEnded
        place = self._history.locate(request.messages, request.tools)
        cap = min(request.max_tokens or self._reply_tokens, self._reply_tokens)
        key = (hash(place.origin), hash(place.keys), cap, request.stop, request.max_tool_calls)
        if key not in self._replies:
            self._replies[key] = asyncio.create_task(self._answer(request, place, cap))
            self._replies[key].add_done_callback(lambda task: self._forget_failure(key, task))
        reply = self._replies[key]
        if not reply.done():
            await asyncio.wait([reply])  # unlike awaiting the task, this does not cancel it with the caller
        if reply.cancelled():
            raise EpisodeEnded
        return reply.result()

    def end(self) -> None:
        """Replies that are still being sampled had no part in the outcome, so they are not recorded."""
        self._has_ended = True
        for reply in self._replies.values():
            reply.cancel()
        self._replies.clear()

    def _forget_failure(self, key: Hashable, task: "asyncio.Task[Reply]") -> None:
        if task.cancelled() or task.exception():
            self._replies.pop(key, None)

    @abstractmethod
    async def count_tokens(self, request: Request) -> int: ...

    @abstractmethod
    async def _answer(self, request: Request, place: Place, cap: int) -> Reply: ...


def name_calls(message: Message, seed: int) -> None:
    for rank, call in enumerate(message.calls):
        call.id = f"call{derive_seed(seed, rank):016x}"  # no punctuation, which some harnesses drop
