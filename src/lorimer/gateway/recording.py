"""This module holds what is common to an episode's model calls, whichever model answers them.

A `Recording` gives a repeated request the same reply, and enforces the episode's budget. The gateway counts
calls, tokens and time itself, because harnesses do not all honour their own step limits alike.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from time import monotonic

from lorimer.core.images import Image
from lorimer.core.records.calls import ModelCall, ModelUsage
from lorimer.core.records.texts import CutBy
from lorimer.core.seeds import derive_seed
from lorimer.gateway.conversation import Message, Reply, Request
from lorimer.gateway.history import History, HistoryMatch
from lorimer.gateway.prompt_log import PromptRecorder
from lorimer.gateway.settings import EpisodeConfig
from lorimer.metrics.gateway import count_model_call

TYPICAL_CHARACTERS_PER_TOKEN = 4

# A ReplyWriter writes replies in the policy's place, for a demonstration.
ReplyWriter = Callable[[Request], Awaitable[Message]]


class ContextFull(Exception):
    """The conversation leaves no room for a reply. The policy caused that, so the episode is scored."""

    def __init__(self, tokens: int, limit: int, request: Request) -> None:
        super().__init__(f"the prompt takes {tokens} tokens, but an episode's context holds {limit}")
        self.tokens = tokens
        self.limit = limit
        self.has_replies = any(message.role == "assistant" for message in request.messages)


class TooManyImages(ContextFull):
    """The conversation has more images than it may. A harness is told that its context is full."""

    def __init__(self, count: int, limit: int, context_tokens: int, request: Request) -> None:
        super().__init__(context_tokens + 1, context_tokens, request)
        self.args = (f"the prompt has {count} images, but episode.max_images is {limit}",)


class BudgetSpent(Exception):
    """The episode has used up its budget. It is scored, and this error's message becomes its ending."""


class EpisodeEnded(Exception):
    """The episode ended before the reply was ready."""


@dataclass(frozen=True)
class Budget:
    """A Budget limits an episode's model calls, sampled tokens and seconds. None means no limit."""

    calls: int | None = None
    tokens: int | None = None
    seconds: float | None = None

    @classmethod
    def from_config(cls, config: EpisodeConfig) -> "Budget":
        return cls(config.max_calls, config.max_tokens, config.max_seconds)


class BudgetMeter:
    """A BudgetMeter counts what an episode has spent of its budget.

    Its clock starts at the first model call. The clock stops while the engine works, because that time
    depends on the engine's load and not on the policy.
    """

    def __init__(self, budget: Budget) -> None:
        self.calls = 0
        self.tokens = 0
        self.waited_seconds = 0.0
        self.cache_queries = 0
        self.cache_hits = 0
        self._budget = budget
        self._waiting_calls = 0
        self._waiting_since = 0.0
        self._seconds_before_pause = 0.0
        self._running_since: float | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether a call is waiting for the model."""
        return self._waiting_calls > 0

    @property
    def is_out_of_time(self) -> bool:
        return self._budget.seconds is not None and self._elapsed_seconds >= self._budget.seconds

    def admit_call(self, wanted_tokens: int) -> int:
        """Count one call and return how many tokens it may sample, or raise BudgetSpent."""
        budget = self._budget
        if budget.calls is not None and self.calls >= budget.calls:
            raise BudgetSpent("out of calls")
        if budget.tokens is not None and self.tokens >= budget.tokens:
            raise BudgetSpent("out of tokens")
        if self.is_out_of_time:
            raise BudgetSpent("out of time")

        self.calls += 1
        if budget.tokens is None:
            return wanted_tokens
        return min(wanted_tokens, budget.tokens - self.tokens)

    @contextmanager
    def pause_clock(self) -> Iterator[None]:
        """Stop the clock while a call waits for the model. It runs again once no call is waiting."""
        self._seconds_before_pause = self._elapsed_seconds
        self._running_since = None
        if not self._waiting_calls:
            self._waiting_since = monotonic()
        self._waiting_calls += 1
        try:
            yield
        finally:
            self._waiting_calls -= 1
            if not self._waiting_calls:
                self._running_since = monotonic()
                self.waited_seconds += self._running_since - self._waiting_since

    @property
    def _elapsed_seconds(self) -> float:
        if self._running_since is None:
            return self._seconds_before_pause
        return self._seconds_before_pause + monotonic() - self._running_since


class Recording(ABC):
    """A Recording answers one episode's model calls and remembers them. A subclass produces the replies."""

    def __init__(self, budget: Budget, max_reply_tokens: int) -> None:
        self.meter = BudgetMeter(budget)
        self.prompt_recorder = PromptRecorder()
        self.unseen_images: set[str] = set()  # the names of the images that were left out of prompts
        self._max_reply_tokens = max_reply_tokens
        self._history = History()
        self._reply_tasks: dict[Hashable, asyncio.Task[Reply]] = {}
        self._has_ended = False

    @property
    def calls(self) -> list[ModelCall]:
        """The token ids and logprobs of each call. An external model gives none, so its list is empty."""
        return []

    @property
    def images(self) -> dict[str, Image]:
        """The images that the calls have placed, by name."""
        return {}

    @property
    def relayed(self) -> ModelUsage | None:
        """The usage that an external model reported, which takes the place of `calls`."""
        return None

    @property
    def transcript(self) -> list[Message]:
        """Each message once, in the order of the calls that first carried it."""
        return self._history.transcript

    def mark_side_calls(self) -> list[Message]:
        """Return the transcript, with `is_side` set outside the agent's own conversation."""
        return self._history.conversations.mark_side_messages(self.transcript)

    async def complete(self, request: Request) -> Reply:
        """Return the policy's next message.

        A request that was made before gets the same reply. So a client that times out and retries waits
        for the reply that is already being sampled.
        """
        if self._has_ended:
            raise EpisodeEnded
        match = self._history.match(request.messages, request.tools)
        max_tokens = min(request.max_tokens or self._max_reply_tokens, self._max_reply_tokens)

        key = (hash(match.origin), hash(match.new_keys), max_tokens, request.stop, request.max_tool_calls)
        task = self._reply_tasks.get(key)
        if task is None:
            produce_reply = partial(self._produce_reply, request, match, max_tokens)
            task = asyncio.create_task(count_model_call(produce_reply, refusals=(ContextFull, BudgetSpent)))
            task.add_done_callback(lambda finished: self._forget_if_failed(key, finished))
            self._reply_tasks[key] = task

        if not task.done():
            await asyncio.wait([task])  # Unlike awaiting the task, this does not cancel it with the caller.
        if task.cancelled():
            raise EpisodeEnded
        return task.result()

    def end(self) -> None:
        """End the episode. Replies still being sampled had no part in the outcome, so they are dropped."""
        self._has_ended = True
        for task in self._reply_tasks.values():
            task.cancel()
        self._reply_tasks.clear()

    @abstractmethod
    async def count_tokens(self, request: Request) -> int:
        """Return the length of the prompt that a request would get."""

    @abstractmethod
    async def _produce_reply(self, request: Request, match: HistoryMatch, max_tokens: int) -> Reply:
        """Get a new reply from the model, and record it."""

    def _find_limit(
        self, request: Request, reply: Reply, allowed_tokens: int, free_tokens: int | None = None
    ) -> CutBy | None:
        """Return the limit that cut a reply short, if one did. `free_tokens` was the room in the context."""
        if not reply.message.truncated:
            return None
        if 0 < reply.completion_tokens < allowed_tokens:
            return "server"
        if allowed_tokens == self._max_reply_tokens:
            return "reply_tokens"
        if allowed_tokens == free_tokens:
            return "context_tokens"
        return "harness" if allowed_tokens == request.max_tokens else "max_tokens"

    def _forget_if_failed(self, key: Hashable, task: "asyncio.Task[Reply]") -> None:
        if task.cancelled() or task.exception():
            self._reply_tasks.pop(key, None)


def assign_call_ids(message: Message, seed: int) -> None:
    """Give each tool call of a reply an id. It has no punctuation, which some harnesses drop."""
    for index, call in enumerate(message.calls):
        call.id = f"call{derive_seed(seed, index):016x}"
