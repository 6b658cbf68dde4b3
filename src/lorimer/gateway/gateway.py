"""This module turns an episode's model calls into token ids, has an engine sample them, and records them.

The invariant is that a token is trained in exactly the context in which it was sampled, once. So sampled ids
are never decoded and encoded again. A call whose messages extend an earlier call reuses that call's ids, and
only its new messages are tokenised. Any other call opens a new branch, so an episode's calls form a tree.
"""

import asyncio
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lorimer.core.errors import InfrastructureError
from lorimer.core.images import Image
from lorimer.core.records.calls import ModelCall
from lorimer.core.seeds import derive_seed
from lorimer.gateway.call_tree import CallTree
from lorimer.gateway.conversation import Message, Reply, Request
from lorimer.gateway.history import HistoryMatch
from lorimer.gateway.prompt_images import Rendered, list_images
from lorimer.gateway.recording import (
    TYPICAL_CHARACTERS_PER_TOKEN,
    Budget,
    ContextFull,
    Recording,
    ReplyWriter,
    TooManyImages,
    assign_call_ids,
)
from lorimer.gateway.routing import check_routing
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import ChatTemplate
from lorimer.inference.engine import Engine, Generation, Sampling

# Some servers report this in place of a missing logprob.
_PLACEHOLDER_LOGPROB = -9999.0
# Text with more characters than this for each token of the context is rejected without being tokenised.
_MAX_CHARACTERS_PER_TOKEN = 32
# Longer text is tokenised on another thread, so that other episodes go on meanwhile.
_MAX_INLINE_CHARACTERS = 8000


@dataclass(frozen=True)
class Gateway:
    """A Gateway opens episodes whose replies are sampled by one engine, through one chat template."""

    engine: Engine
    template: ChatTemplate
    temperature: float
    reply_tokens: int
    context_tokens: int
    budget: Budget = field(default_factory=Budget)
    records_routing: bool = False  # only the trainer has a use for it
    max_images: int = EpisodeConfig().max_images

    @classmethod
    def from_config(
        cls, config: EpisodeConfig, engine: Engine, template: ChatTemplate, longest_context: int | None
    ) -> "Gateway":
        """Return a gateway that enforces `config`. `longest_context` is the model's own limit, if any."""
        template = template.configure(config)
        if not getattr(engine, "takes_images", False):
            template = template.without_images()
        return cls(
            engine=engine,
            template=template,
            temperature=config.temperature,
            reply_tokens=config.reply_tokens,
            context_tokens=config.clamp_context(longest_context),
            budget=Budget.from_config(config),
            max_images=config.max_images,
        )

    def open_episode(
        self, seed: int, budget: Budget | None = None, reply_writer: ReplyWriter | None = None
    ) -> Recording:
        """Start to record an episode. If there is a `reply_writer`, it replies instead of the engine."""
        return _TokenRecording(self, seed, budget or self.budget, reply_writer)


class _TokenRecording(Recording):
    """This recording keeps the token ids and logprobs of each call, so its episode can be trained on."""

    def __init__(self, gateway: Gateway, seed: int, budget: Budget, reply_writer: ReplyWriter | None) -> None:
        super().__init__(budget, gateway.reply_tokens)
        self._gateway = gateway
        self._seed = seed
        self._reply_writer = reply_writer
        self._tree = CallTree()

    @property
    def calls(self) -> list[ModelCall]:
        return self._tree.export_calls()

    @property
    def images(self) -> dict[str, Image]:
        return self._tree.export_images()

    async def count_tokens(self, request: Request) -> int:
        match = self._history.match(request.messages, request.tools)
        try:
            added = await self._tokenise_new_messages(request, match)
        except ContextFull as overflow:
            return overflow.tokens
        return len(self._tree.build_sequence(match.parent)) + len(added.tokens)

    async def _produce_reply(self, request: Request, match: HistoryMatch, max_tokens: int) -> Reply:
        template = self._gateway.template
        context_tokens = self._gateway.context_tokens

        added = await self._tokenise_new_messages(request, match)
        if not template.takes_images:
            self.unseen_images.update(image.name for image in list_images(match.new_messages))
        prompt = self._tree.build_sequence(match.parent)
        prompt.fromlist(added.tokens)
        free_tokens = context_tokens - len(prompt)
        if free_tokens < 1:
            raise ContextFull(len(prompt), context_tokens, request)

        seed = derive_seed(self._seed, self.meter.calls)
        allowed_tokens = self.meter.admit_call(min(free_tokens, max_tokens))
        # The parent's routing lacks its last token, which the engine reads only now.
        first_unrouted = max(len(prompt) - len(added.tokens) - 1, 0)
        routing_start = first_unrouted if self._gateway.records_routing else None
        sampling = Sampling(
            allowed_tokens,
            self._gateway.temperature,
            seed,
            episode=self._seed,
            routing_start=routing_start,
            images=self._tree.place_images(match.parent, added.images),
        )
        with self.meter.pause_clock():
            generation = await self._generate(request, prompt, sampling)
        if len(generation.tokens) > free_tokens:
            raise ContextFull(len(prompt) + len(generation.tokens), context_tokens, request)

        completion = cut_at_stop(generation, request.stop, template)
        tokens = completion.generation.tokens
        is_truncated = completion.stop_sequence is None and tokens[-1] not in template.stop_tokens
        message = template.replies.read(completion.text, request.tools, request.max_tool_calls, is_truncated)
        assign_call_ids(message, seed)

        message.call_index = self._tree.add(match.parent, added, completion.generation, message)
        self._history.add(match, message)
        self.meter.tokens += len(tokens)
        reply = Reply(
            message,
            prompt_tokens=len(prompt),
            cached_tokens=len(prompt) - len(added.tokens),
            completion_tokens=len(tokens),
            reasoning_tokens=_count_reasoning_tokens(message, completion, template),
            stop_sequence=None if message.calls else completion.stop_sequence,
        )
        cut_by = self._find_limit(request, reply, allowed_tokens, free_tokens)
        self.prompt_recorder.add(request, match, reply, cut_by, added.text, _spell_out(completion, template))
        return reply

    async def _generate(self, request: Request, prompt: Sequence[int], sampling: Sampling) -> Generation:
        """Sample a reply, or tokenise a demonstration's reply, which has no logprobs."""
        if self._reply_writer:
            message = await self._reply_writer(request)
            return Generation(self._gateway.template.encode_reply(message, request.tools), [])

        generation = await self._gateway.engine.generate(prompt, sampling)
        self.meter.cache_queries += generation.cache_queries
        self.meter.cache_hits += generation.cache_hits
        if not generation.tokens:
            raise InfrastructureError("the engine returned no token")
        has_every_logprob = len(generation.logprobs) == len(generation.tokens)
        if not has_every_logprob or not all(map(_is_usable_logprob, generation.logprobs)):
            raise InfrastructureError("the engine returned a token without a usable logprob")

        if generation.routing is None or sampling.routing_start is None:
            return replace(generation, routing=None)
        check_routing(generation.routing, len(prompt) - sampling.routing_start + len(generation.tokens) - 1)
        return generation

    async def _tokenise_new_messages(self, request: Request, match: HistoryMatch) -> Rendered:
        """Return what goes between the parent's reply, if there is one, and the next reply."""
        template = self._gateway.template
        context_tokens = self._gateway.context_tokens

        characters = sum(len(message.content) + len(str(message.calls)) for message in match.new_messages)
        characters += match.tools_size
        if characters > max(context_tokens, _MAX_INLINE_CHARACTERS) * _MAX_CHARACTERS_PER_TOKEN:
            estimate = max(characters // TYPICAL_CHARACTERS_PER_TOKEN, context_tokens + 1)
            raise ContextFull(estimate, context_tokens, request)

        new_image_count = len(list_images(match.new_messages)) if template.takes_images else 0
        image_count = self._tree.count_images(match.parent) + new_image_count
        if image_count > self._gateway.max_images:
            raise TooManyImages(image_count, self._gateway.max_images, context_tokens, request)

        def tokenise() -> Rendered:
            if match.parent is None:
                return template.render_prompt(match.new_messages, request.tools)
            last_token = self._tree.get_last_token(match.parent)
            parent_calls = self._tree.get_reply(match.parent).calls
            return template.render_continuation(match.new_messages, request.tools, last_token, parent_calls)

        if characters < _MAX_INLINE_CHARACTERS and not new_image_count:
            return tokenise()
        return await asyncio.to_thread(tokenise)


@dataclass(frozen=True)
class Completion:
    """A Completion is a generation with its text, after any stop sequence has been applied."""

    generation: Generation
    text: str
    stop_sequence: str | None = None


def cut_at_stop(generation: Generation, stops: Sequence[str], template: ChatTemplate) -> Completion:
    """Cut a generation at its first stop sequence. This happens after sampling, so it suits any engine.

    The tokens are kept up to the one that completes the sequence. The text ends before the sequence.
    """
    tokens = generation.tokens
    text = template.decode_reply(tokens)
    present_stops = [stop for stop in stops if stop in text]
    if not present_stops:
        return Completion(generation, text)

    length = min(_count_tokens_through(stop, tokens, template) for stop in present_stops)
    text = template.decode_reply(tokens[:length])
    position, first_stop = min((text.index(stop), stop) for stop in present_stops if stop in text)
    routing = generation.routing
    if routing is not None:
        routing = routing[: len(routing) - (len(tokens) - length)]
    kept = Generation(
        tokens[:length], generation.logprobs[:length], generation.versions[:length], routing=routing
    )
    return Completion(kept, text[:position], first_stop)


def _spell_out(completion: Completion, template: ChatTemplate) -> str:
    """Return the text of all of a completion's tokens, with the stop token or stop sequence that ended it."""
    tokens = completion.generation.tokens
    text = completion.text if completion.stop_sequence is None else template.decode_reply(tokens)
    return text + template.spell_stop_token(tokens[-1])


def _count_tokens_through(text: str, tokens: list[int], template: ChatTemplate) -> int:
    """Return how many leading tokens it takes to contain `text`, or all of them if it never appears."""

    def contains_text(length: int) -> bool:
        return text in template.decode_reply(tokens[:length])

    return bisect_left(range(len(tokens)), True, lo=1, key=contains_text)


def _count_reasoning_tokens(message: Message, completion: Completion, template: ChatTemplate) -> int:
    if not message.reasoning:
        return 0
    closing_tag = template.replies.end_of_reasoning
    last_text = closing_tag if closing_tag in completion.text else message.reasoning
    return _count_tokens_through(last_text, completion.generation.tokens, template)


def _is_usable_logprob(logprob: float | None) -> bool:
    return logprob is not None and math.isfinite(logprob) and logprob > _PLACEHOLDER_LOGPROB
