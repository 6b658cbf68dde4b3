"""Recording an episode's model calls.

The invariant: a token is trained in exactly the context in which it was sampled, once. So sampled
ids are never decoded and encoded again. A call whose messages extend an earlier call reuses that
call's ids and tokenises only what is new; any other call opens a branch. A request that was made
before gets the reply that it got then.
"""

import asyncio
import math
from array import array
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field

from lorimer.config import EpisodeConfig
from lorimer.engine.base import Engine, Generation, Sampling
from lorimer.errors import InfrastructureError
from lorimer.gateway.budget import Budget, Meter
from lorimer.gateway.conversation import Message, Reply, Request
from lorimer.gateway.history import History, Place
from lorimer.gateway.replies import END_THINK
from lorimer.gateway.template import ChatTemplate
from lorimer.records import Call
from lorimer.seeds import derive_seed

# What some servers report in place of a missing logprob.
_PLACEHOLDER_LOGPROB = -9999.0
# Text this much longer than the context is refused without being tokenised.
_MOST_CHARACTERS_A_TOKEN = 32
_USUAL_CHARACTERS_A_TOKEN = 4
# Longer text is tokenised on another thread, so that other episodes go on meanwhile.
_QUICK_CHARACTERS = 8000

# Writes replies in the policy's place, for a demonstration.
Author = Callable[[Request], Awaitable[Message]]


class ContextFull(Exception):
    """The conversation leaves no room for a reply. That is the policy's doing, so it is scored."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"the prompt takes {tokens} tokens, but an episode's context holds {limit}")
        self.tokens, self.limit = tokens, limit


class EpisodeEnded(Exception):
    """The episode ended before the reply was ready."""


@dataclass(frozen=True)
class Gateway:
    engine: Engine
    template: ChatTemplate
    temperature: float
    reply_tokens: int
    context_tokens: int
    budget: Budget = field(default_factory=Budget)

    @classmethod
    def within(
        cls, limits: EpisodeConfig, engine: Engine, template: ChatTemplate, longest_context: int | None
    ) -> "Gateway":
        budget = Budget(limits.max_calls, limits.max_tokens, limits.max_seconds)
        context = min(limits.context_tokens, longest_context or limits.context_tokens)
        return cls(engine, template, limits.temperature, limits.reply_tokens, context, budget)

    def open_episode(
        self, seed: int, budget: Budget | None = None, author: Author | None = None
    ) -> "Recording":
        return Recording(self, seed, budget or self.budget, author)


@dataclass(frozen=True, slots=True)
class _Turn:
    """A `Call` in four bytes a token."""

    parent: int | None
    added: "array[int]"
    completion: "array[int]"
    logprobs: "array[float]"


class Recording:
    """One episode's calls, as a tree."""

    def __init__(self, gateway: Gateway, seed: int, budget: Budget, author: Author | None) -> None:
        self.meter = Meter(budget)
        self._gateway = gateway
        self._seed = seed
        self._author = author
        self._history = History()
        self._turns: list[_Turn] = []
        self._replies: dict[Hashable, asyncio.Task[Reply]] = {}
        self._has_ended = False

    @property
    def calls(self) -> list[Call]:
        return [
            Call(
                parent=turn.parent,
                added_token_ids=turn.added.tolist(),
                completion_token_ids=turn.completion.tolist(),
                logprobs=turn.logprobs.tolist(),
            )
            for turn in self._turns
        ]

    @property
    def transcript(self) -> list[Message]:
        """Each message once, in the order of the calls that first carried it."""
        return self._history.transcript

    async def complete(self, request: Request) -> Reply:
        """The policy's next message. A caller that gives up and asks again waits for the same one."""
        if self._has_ended:
            raise EpisodeEnded
        place = self._history.locate(request.messages, request.tools)
        key = (place.origin, place.keys, request.max_tokens, request.stop, request.max_tool_calls)
        if key not in self._replies:
            self._replies[key] = asyncio.create_task(self._answer(request, place))
            self._replies[key].add_done_callback(lambda task: self._forget_failure(key, task))
        reply = self._replies[key]
        if not reply.done():
            await asyncio.wait([reply])  # unlike awaiting the task, this does not cancel it with the caller
        if reply.cancelled():
            raise EpisodeEnded
        return reply.result()

    async def count_tokens(self, request: Request) -> int:
        place = self._history.locate(request.messages, request.tools)
        try:
            return len(self._tokens_through(place.parent)) + len(await self._tokenise(request, place))
        except ContextFull as full:
            return full.tokens

    def end(self) -> None:
        """Replies that are still being sampled had no part in the outcome, so they are not recorded."""
        self._has_ended = True
        for reply in self._replies.values():
            reply.cancel()
        self._replies.clear()

    def _forget_failure(self, key: Hashable, task: "asyncio.Task[Reply]") -> None:
        if task.cancelled() or task.exception():
            self._replies.pop(key, None)

    async def _answer(self, request: Request, place: Place) -> Reply:
        gateway, template = self._gateway, self._gateway.template
        added = array("i", await self._tokenise(request, place))
        prompt = self._tokens_through(place.parent) + added
        room = gateway.context_tokens - len(prompt)
        if room < 1:
            raise ContextFull(len(prompt), gateway.context_tokens)
        seed = derive_seed(self._seed, self.meter.calls)
        longest = self.meter.admit(min(room, gateway.reply_tokens, request.max_tokens or room))
        with self.meter.paused():
            if self._author:
                generation = Generation(template.reply_tokens(await self._author(request), request.tools), [])
            else:
                generation = await self._sample(prompt.tolist(), Sampling(longest, gateway.temperature, seed))
        if len(generation.tokens) > room:
            raise ContextFull(len(prompt) + len(generation.tokens), gateway.context_tokens)
        generation, text, stop = _cut_at_stop(generation, request.stop, template)
        message = template.replies.read(text, request.tools, request.max_tool_calls)
        message.call_index = len(self._turns)
        for rank, call in enumerate(message.calls):
            call.id = f"call{derive_seed(seed, rank):016x}"  # no punctuation, which some harnesses drop
        self.meter.tokens += len(generation.tokens)
        self._turns.append(
            _Turn(place.parent, added, array("i", generation.tokens), array("d", generation.logprobs))
        )
        self._history.add(place, message)
        ended = generation.tokens[-1] in template.stop_tokens
        return Reply(
            message,
            "tool_calls" if message.calls else "stop_sequence" if stop else "end" if ended else "length",
            prompt_tokens=len(prompt),
            cached_tokens=len(prompt) - len(added),
            completion_tokens=len(generation.tokens),
            reasoning_tokens=_length_through(END_THINK, generation.tokens, template)
            if message.reasoning
            else 0,
            stop_sequence=None if message.calls else stop,
        )

    async def _sample(self, prompt: list[int], sampling: Sampling) -> Generation:
        generation = await self._gateway.engine.generate(prompt, sampling)
        if not generation.tokens:
            raise InfrastructureError("the engine returned no token")
        if len(generation.logprobs) != len(generation.tokens) or not all(map(_usable, generation.logprobs)):
            raise InfrastructureError("the engine returned a token without a usable logprob")
        return generation

    async def _tokenise(self, request: Request, place: Place) -> list[int]:
        template, limit = self._gateway.template, self._gateway.context_tokens
        characters = sum(len(one.content) + len(str(one.calls)) for one in place.rest)
        characters += len(place.origin) if isinstance(place.origin, bytes) else 0
        if characters > max(limit, _QUICK_CHARACTERS) * _MOST_CHARACTERS_A_TOKEN:
            raise ContextFull(max(characters // _USUAL_CHARACTERS_A_TOKEN, limit + 1), limit)

        def tokenise() -> list[int]:
            if place.parent is None:
                return template.opening(place.rest, request.tools)
            return template.continuation(place.rest, request.tools, self._turns[place.parent].completion[-1])

        return tokenise() if characters < _QUICK_CHARACTERS else await asyncio.to_thread(tokenise)

    def _tokens_through(self, call: int | None) -> "array[int]":
        pieces: list[array[int]] = []
        while call is not None:
            turn = self._turns[call]
            pieces += [turn.completion, turn.added]
            call = turn.parent
        return array("i", b"".join(reversed(pieces)))


def _cut_at_stop(
    generation: Generation, stops: Sequence[str], template: ChatTemplate
) -> tuple[Generation, str, str | None]:
    """Keeps the tokens up to the one that completes a stop sequence, and the text before that sequence."""
    tokens = generation.tokens
    text = template.reply_text(tokens)
    if not (met := [stop for stop in stops if stop in text]):
        return generation, text, None

    length = min(_length_through(stop, tokens, template) for stop in met)
    text = template.reply_text(tokens[:length])
    at, stop = min((text.index(stop), stop) for stop in met if stop in text)
    return Generation(tokens[:length], generation.logprobs[:length]), text[:at], stop


def _length_through(text: str, tokens: list[int], template: ChatTemplate) -> int:
    """How many tokens it takes to get past `text`; all of them if it never comes."""
    return bisect_left(
        range(len(tokens)), True, lo=1, key=lambda end: text in template.reply_text(tokens[:end])
    )


def _usable(logprob: float | None) -> bool:
    return logprob is not None and math.isfinite(logprob) and logprob > _PLACEHOLDER_LOGPROB
