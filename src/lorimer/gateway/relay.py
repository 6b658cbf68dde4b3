"""This module passes an episode's model calls on to an external model.

Such a model gives no token ids, so its episodes can be scored but not trained on.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from lorimer.core.records.calls import ModelUsage
from lorimer.core.seeds import derive_seed
from lorimer.gateway.conversation import Reply, Request
from lorimer.gateway.external import ExternalReply, RequestRefused, is_context_overflow
from lorimer.gateway.history import HistoryMatch
from lorimer.gateway.metered import estimate_image_tokens
from lorimer.gateway.recording import (
    TYPICAL_CHARACTERS_PER_TOKEN,
    Budget,
    ContextFull,
    Recording,
    ReplyWriter,
    assign_call_ids,
)

AskModel = Callable[[Request], Awaitable[ExternalReply]]


@dataclass(frozen=True)
class Relay:
    """A Relay takes the place of a `Gateway` when the model is external. `ask` calls that model."""

    ask: AskModel
    reply_tokens: int
    context_tokens: int
    budget: Budget = field(default_factory=Budget)

    def open_episode(
        self, seed: int, budget: Budget | None = None, reply_writer: ReplyWriter | None = None
    ) -> Recording:
        """Start to record an episode. If there is a `reply_writer`, it replies instead of the model."""
        return _RelayRecording(self, seed, budget or self.budget, reply_writer)


class _RelayRecording(Recording):
    def __init__(self, relay: Relay, seed: int, budget: Budget, reply_writer: ReplyWriter | None) -> None:
        super().__init__(budget, relay.reply_tokens)
        self._relay = relay
        self._seed = seed
        self._reply_writer = reply_writer
        self._reply_count = 0
        self._input_tokens = 0

    @property
    def relayed(self) -> ModelUsage:
        return ModelUsage(
            calls=self._reply_count, input_tokens=self._input_tokens, output_tokens=self.meter.tokens
        )

    async def count_tokens(self, request: Request) -> int:
        """Estimate the prompt's length, because Chat Completions has no route that counts tokens."""
        characters = sum(len(message.content) + len(str(message.calls)) for message in request.messages)
        characters += sum(len(str(tool)) for tool in request.tools)
        images = (image for message in request.messages for image in message.images)
        return characters // TYPICAL_CHARACTERS_PER_TOKEN + sum(map(estimate_image_tokens, images))

    async def _produce_reply(self, request: Request, match: HistoryMatch, max_tokens: int) -> Reply:
        context_tokens = self._relay.context_tokens
        seed = derive_seed(self._seed, self.meter.calls)
        allowed_tokens = self.meter.admit_call(max_tokens)
        capped_request = replace(request, max_tokens=allowed_tokens)
        try:
            with self.meter.pause_clock():
                external_reply = await self._ask(capped_request)
        except RequestRefused as error:
            if not is_context_overflow(error):
                raise
            estimate = max(await self.count_tokens(request), context_tokens + 1)
            raise ContextFull(estimate, context_tokens, request) from error
        if external_reply.input_tokens > context_tokens:
            raise ContextFull(external_reply.input_tokens, context_tokens, request)

        message = external_reply.message
        message.calls = message.calls[: request.max_tool_calls]
        message.truncated = external_reply.is_cut
        message.call_index = self._reply_count
        assign_call_ids(message, seed)

        self._history.add(match, message)
        self.unseen_images |= external_reply.unseen_images
        self._reply_count += 1
        self._input_tokens += external_reply.input_tokens
        self.meter.tokens += external_reply.output_tokens
        reply = Reply(
            message,
            prompt_tokens=external_reply.input_tokens,
            cached_tokens=0,
            completion_tokens=external_reply.output_tokens,
        )
        self.prompt_recorder.add(request, match, reply, self._find_limit(request, reply, allowed_tokens))
        return reply

    async def _ask(self, request: Request) -> ExternalReply:
        if self._reply_writer is None:
            return await self._relay.ask(request)
        message = await self._reply_writer(request)
        return ExternalReply(message, await self.count_tokens(request), output_tokens=0, is_cut=False)
