"""Recording an episode's model calls, token for token.

The invariant: a token is trained in exactly the context in which it was sampled, once. So sampled
ids are never decoded and encoded again. A call whose messages extend an earlier call reuses that
call's ids and tokenises only what is new; any other call opens a branch.
"""

import asyncio
import math
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

from lorimer.core.errors import InfrastructureError
from lorimer.core.records import ModelCall
from lorimer.core.seeds import derive_seed
from lorimer.gateway.conversation import Message, Reply, Request
from lorimer.gateway.history import Place
from lorimer.gateway.recording import (
    USUAL_CHARACTERS_A_TOKEN,
    Budget,
    ContextFull,
    Recording,
    ReplyWriter,
    name_calls,
)
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import ChatTemplate
from lorimer.inference.engine import Engine, Generation, Sampling


def cut_at_stop(
    generation: Generation, stops: Sequence[str], template: ChatTemplate
) -> tuple[Generation, str, str | None]:
    """Keeps the tokens up to the one that completes a stop sequence, and the text before that sequence."""
    tokens = generation.tokens
    text = template.decode_reply(tokens)
    if not (met := [stop for stop in stops if stop in text]):
        return generation, text, None

    length = min(length_through(stop, tokens, template) for stop in met)
    text = template.decode_reply(tokens[:length])
    at, stop = min((text.index(stop), stop) for stop in met if stop in text)
    kept = Generation(tokens[:length], generation.logprobs[:length], generation.versions[:length])
    return kept, text[:at], stop


def length_through(text: str, tokens: list[int], template: ChatTemplate) -> int:
    """How many tokens it takes to get past `text`; all of them if it never comes."""
    return bisect_left(
        range(len(tokens)), True, lo=1, key=lambda end: text in template.decode_reply(tokens[:end])
    )


_TOKEN: Final = "i"
_CHUNK_BYTES = 2048


@dataclass(frozen=True, slots=True)
class _Turn:
    parent: int | None
    added: tuple[bytes, ...]
    completion: bytes
    logprobs: "array[float]"
    versions: bytes
    reply: Message


class Turns:
    """Equal chunks are kept once, so branches that start alike share that start."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._chunks: dict[bytes, bytes] = {}

    def add(self, parent: int | None, added: Sequence[int], generation: Generation, reply: Message) -> int:
        data = array(_TOKEN, added).tobytes()
        chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
        shared = tuple(self._chunks.setdefault(chunk, chunk) for chunk in chunks)
        completion = array(_TOKEN, generation.tokens).tobytes()
        logprobs, versions = array("d", generation.logprobs), array(_TOKEN, generation.versions).tobytes()
        self._turns.append(_Turn(parent, shared, completion, logprobs, versions, reply))
        return len(self._turns) - 1

    def through(self, call: int | None) -> "array[int]":
        """That call's prompt and completion."""
        pieces: list[bytes] = []
        while call is not None:
            turn = self._turns[call]
            pieces += [turn.completion, *reversed(turn.added)]
            call = turn.parent
        return array(_TOKEN, b"".join(reversed(pieces)))

    def last_token(self, call: int) -> int:
        return memoryview(self._turns[call].completion).cast(_TOKEN)[-1]

    def reply(self, call: int) -> Message:
        return self._turns[call].reply

    def calls(self) -> list[ModelCall]:
        return [
            ModelCall(
                parent=turn.parent,
                added_token_ids=_tokens(turn.added),
                completion_token_ids=_tokens([turn.completion]),
                logprobs=turn.logprobs.tolist(),
                versions=_tokens([turn.versions]),
                truncated=turn.reply.truncated,
            )
            for turn in self._turns
        ]


def _tokens(pieces: Sequence[bytes]) -> list[int]:
    return array(_TOKEN, b"".join(pieces)).tolist()


# What some servers report in place of a missing logprob.
_PLACEHOLDER_LOGPROB = -9999.0
# Text this much longer than the context is refused without being tokenised.
_MOST_CHARACTERS_A_TOKEN = 32
# Longer text is tokenised on another thread, so that other episodes go on meanwhile.
_QUICK_CHARACTERS = 8000


@dataclass(frozen=True)
class Gateway:
    engine: Engine
    template: ChatTemplate
    temperature: float
    reply_tokens: int
    context_tokens: int
    budget: Budget = field(default_factory=Budget)

    @classmethod
    def from_config(
        cls, limits: EpisodeConfig, engine: Engine, template: ChatTemplate, longest_context: int | None
    ) -> "Gateway":
        budget, context = Budget.from_config(limits), limits.clamp_context(longest_context)
        template = template.configure(limits)
        return cls(engine, template, limits.temperature, limits.reply_tokens, context, budget)

    def open_episode(
        self, seed: int, budget: Budget | None = None, author: ReplyWriter | None = None
    ) -> Recording:
        return _TokenRecording(self, seed, budget or self.budget, author)


class _TokenRecording(Recording):
    """One episode's calls, as a tree."""

    def __init__(self, gateway: Gateway, seed: int, budget: Budget, author: ReplyWriter | None) -> None:
        super().__init__(budget, gateway.reply_tokens)
        self._gateway = gateway
        self._seed = seed
        self._author = author
        self._turns = Turns()

    @property
    def calls(self) -> list[ModelCall]:
        return self._turns.calls()

    async def count_tokens(self, request: Request) -> int:
        place = self._history.locate(request.messages, request.tools)
        try:
            return len(self._turns.through(place.parent)) + len(await self._tokenise(request, place))
        except ContextFull as full:
            return full.tokens

    async def _answer(self, request: Request, place: Place, cap: int) -> Reply:
        gateway, template = self._gateway, self._gateway.template
        added = await self._tokenise(request, place)
        prompt = self._turns.through(place.parent)
        prompt.fromlist(added)
        room = gateway.context_tokens - len(prompt)
        if room < 1:
            raise ContextFull(len(prompt), gateway.context_tokens, request)
        seed = derive_seed(self._seed, self.meter.calls)
        sampling = Sampling(self.meter.admit(min(room, cap)), gateway.temperature, seed, self._seed)
        with self.meter.paused():
            if self._author:
                generation = Generation(template.encode_reply(await self._author(request), request.tools), [])
            else:
                generation = await self._sample(prompt, sampling)
        if len(generation.tokens) > room:
            raise ContextFull(len(prompt) + len(generation.tokens), gateway.context_tokens, request)
        generation, text, stop = cut_at_stop(generation, request.stop, template)
        tokens = generation.tokens
        truncated = stop is None and tokens[-1] not in template.stop_tokens
        message = template.replies.read(text, request.tools, request.max_tool_calls, truncated)
        name_calls(message, seed)
        message.call_index = self._turns.add(place.parent, added, generation, message)
        self._history.add(place, message)
        self.meter.tokens += len(tokens)
        return Reply(
            message,
            prompt_tokens=len(prompt),
            cached_tokens=len(prompt) - len(added),
            completion_tokens=len(tokens),
            reasoning_tokens=_reasoning_tokens(message, text, tokens, template),
            stop_sequence=None if message.calls else stop,
        )

    async def _sample(self, prompt: Sequence[int], sampling: Sampling) -> Generation:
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
            raise ContextFull(max(characters // USUAL_CHARACTERS_A_TOKEN, limit + 1), limit, request)

        def tokenise() -> list[int]:
            if place.parent is None:
                return template.encode_prompt(place.rest, request.tools)
            last_token = self._turns.last_token(place.parent)
            calls = self._turns.reply(place.parent).calls
            return template.encode_continuation(place.rest, request.tools, last_token, calls)

        return tokenise() if characters < _QUICK_CHARACTERS else await asyncio.to_thread(tokenise)


def _reasoning_tokens(message: Message, text: str, tokens: list[int], template: ChatTemplate) -> int:
    if not message.reasoning:
        return 0
    closing = template.replies.end_of_reasoning
    return length_through(closing if closing in text else message.reasoning, tokens, template)


def _usable(logprob: float | None) -> bool:
    return logprob is not None and math.isfinite(logprob) and logprob > _PLACEHOLDER_LOGPROB
