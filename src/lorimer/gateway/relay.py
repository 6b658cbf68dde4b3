"""A gateway that passes calls on to someone else's model. It has no token ids, so it is for scoring only."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from lorimer.core.records import ModelUsage
from lorimer.core.seeds import derive_seed
from lorimer.gateway.conversation import Reply, Request
from lorimer.gateway.external import ExternalReply, RequestRefused
from lorimer.gateway.history import Place
from lorimer.gateway.recording import (
    USUAL_CHARACTERS_A_TOKEN,
    Budget,
    ContextFull,
    Recording,
    ReplyWriter,
    name_calls,
)

Ask = Callable[[Request], Awaitable[ExternalReply]]

# As OpenAI, Anthropic, vLLM, SGLang and llama.cpp put it.
_TOO_LONG = re.compile(r"context[ _](length|window|size)|prompt is too long|maximum model length", re.I)


def is_context_overflow(refusal: Exception) -> bool:
    return bool(_TOO_LONG.search(str(refusal)))


@dataclass(frozen=True)
class Relay:
    ask: Ask
    reply_tokens: int
    context_tokens: int
    budget: Budget = field(default_factory=Budget)

    def open_episode(
        self, seed: int, budget: Budget | None = None, author: ReplyWriter | None = None
    ) -> Recording:
        return _Relayed(self, seed, budget or self.budget, author)


class _Relayed(Recording):
    def __init__(self, relay: Relay, seed: int, budget: Budget, author: ReplyWriter | None) -> None:
        super().__init__(budget, relay.reply_tokens)
        self._relay, self._seed, self._author = relay, seed, author
        self._answers = self._input_tokens = 0

    @property
    def relayed(self) -> ModelUsage:
        return ModelUsage(
            calls=self._answers, input_tokens=self._input_tokens, output_tokens=self.meter.tokens
        )

    async def count_tokens(self, request: Request) -> int:
        """An estimate: the Chat API has no way to ask."""
        texts = [*(one.content + str(one.calls) for one in request.messages), *map(str, request.tools)]
        return sum(map(len, texts)) // USUAL_CHARACTERS_A_TOKEN

    async def _answer(self, request: Request, place: Place, cap: int) -> Reply:
        limit, seed = self._relay.context_tokens, derive_seed(self._seed, self.meter.calls)
        asked = replace(request, max_tokens=self.meter.admit(cap))
        try:
            with self.meter.paused():
                if self._author:
                    answer = ExternalReply(
                        await self._author(asked), await self.count_tokens(asked), 0, False
                    )
                else:
                    answer = await self._relay.ask(asked)
        except RequestRefused as error:
            if is_context_overflow(error):
                raise ContextFull(max(await self.count_tokens(request), limit + 1), limit, request) from error
            raise
        if answer.input_tokens > limit:
            raise ContextFull(answer.input_tokens, limit, request)
        message = answer.message
        message.calls = message.calls[: request.max_tool_calls]
        message.truncated = answer.is_cut
        name_calls(message, seed)
        message.call_index = self._answers
        self._history.add(place, message)
        self._answers += 1
        self._input_tokens += answer.input_tokens
        self.meter.tokens += answer.output_tokens
        return Reply(
            message,
            prompt_tokens=answer.input_tokens,
            cached_tokens=0,
            completion_tokens=answer.output_tokens,
        )
