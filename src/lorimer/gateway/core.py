"""Recording an episode's model calls.

The invariant: a token is trained in exactly the context in which it was sampled, once. So sampled
ids are never decoded and encoded again. A call whose messages extend an earlier call reuses that
call's ids and tokenises only what is new; any other call opens a branch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lorimer.engine.base import Engine, Generation, Sampling
from lorimer.errors import InfrastructureError
from lorimer.gateway.conversation import Message, Tool
from lorimer.gateway.fenced import read_call
from lorimer.gateway.template import ChatTemplate
from lorimer.records import Call
from lorimer.seeds import derive_seed

# What some servers report in place of a missing logprob.
_PLACEHOLDER_LOGPROB = -9999.0


class ContextFull(Exception):
    """The conversation leaves no room for a reply. That is the policy's doing, so it is scored."""


@dataclass(frozen=True)
class Gateway:
    engine: Engine
    template: ChatTemplate
    temperature: float
    reply_tokens: int
    context_tokens: int

    def open_episode(self, seed: int) -> "Recording":
        return Recording(self, seed)


@dataclass(frozen=True)
class _Turn:
    messages: tuple[Message, ...]  # ends with the reply
    tools: tuple[Tool, ...]
    tokens: list[int]  # prompt, then completion


@dataclass(frozen=True)
class _Prompt:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    parent: int | None
    inherited: list[int]
    added: list[int]

    @property
    def tokens(self) -> list[int]:
        return self.inherited + self.added


class Recording:
    """One episode's calls, as a tree."""

    def __init__(self, gateway: Gateway, seed: int) -> None:
        self.calls: list[Call] = []
        self._turns: list[_Turn] = []
        self._gateway = gateway
        self._seed = seed

    async def complete(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Message:
        """Sample the policy's next message."""
        gateway = self._gateway
        prompt = self._prompt(tuple(messages), tuple(tools))
        room = min(gateway.reply_tokens, gateway.context_tokens - len(prompt.tokens))
        if room < 1:
            raise ContextFull
        sampling = Sampling(room, gateway.temperature, derive_seed(self._seed, len(self.calls)))
        generation = await gateway.engine.generate(prompt.tokens, sampling)
        if len(generation.logprobs) != len(generation.tokens) or not all(map(_usable, generation.logprobs)):
            raise InfrastructureError("the engine returned a token without a usable logprob")
        return self._record(prompt, generation)

    def demonstrate(self, messages: Sequence[Message], tools: Sequence[Tool], reply: str) -> Message:
        """Record a given reply as if the policy had written it. It has no logprobs."""
        prompt = self._prompt(tuple(messages), tuple(tools))
        tokens = self._gateway.template.reply_tokens(reply)
        if len(prompt.tokens) + len(tokens) > self._gateway.context_tokens:
            raise ContextFull
        return self._record(prompt, Generation(tokens, []))

    def _prompt(self, messages: tuple[Message, ...], tools: tuple[Tool, ...]) -> _Prompt:
        template = self._gateway.template
        extended = [
            (len(turn.messages), index)
            for index, turn in enumerate(self._turns)
            if turn.tools == tools and turn.messages == messages[: len(turn.messages)]
        ]
        if not extended:
            return _Prompt(messages, tools, None, [], template.opening(messages, tools))
        length, parent = max(extended)
        inherited = self._turns[parent].tokens
        added = template.continuation(messages, tools, length - 1, inherited[-1])
        return _Prompt(messages, tools, parent, inherited, added)

    def _record(self, prompt: _Prompt, generation: Generation) -> Message:
        text = self._gateway.template.reply_text(generation.tokens)
        reply = Message("assistant", text, read_call(text, prompt.tools))
        self._turns.append(_Turn((*prompt.messages, reply), prompt.tools, prompt.tokens + generation.tokens))
        self.calls.append(
            Call(
                parent=prompt.parent,
                added_token_ids=prompt.added,
                completion_token_ids=generation.tokens,
                logprobs=generation.logprobs,
            )
        )
        return reply


def _usable(logprob: float | None) -> bool:
    return logprob is not None and math.isfinite(logprob) and logprob > _PLACEHOLDER_LOGPROB
