"""This module connects to the model that writes tasks: a model at an endpoint, or the policy itself."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from lorimer.core.errors import InfrastructureError, InputError, TaskError
from lorimer.core.seeds import derive_seed
from lorimer.gateway.conversation import Message, Request
from lorimer.gateway.external import ExternalModel, ExternalReply, RequestRefused
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.metered import Ask
from lorimer.gateway.recording import Budget, ContextFull
from lorimer.store.base import Store
from lorimer.synthesis.settings import SynthesisSettings, WriterConfig
from lorimer.synthesis.writers.model.client import WriterClient

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler

_CHECK_REPLY_TOKENS = 16


@asynccontextmanager
async def connect_to_writer(settings: SynthesisSettings, policy: "Sampler | None") -> AsyncIterator[Ask]:
    """Yield a function that asks the policy, or without one the model at `writer.url`.

    That function raises TaskError for a failure that concerns only one task, such as too long a prompt.
    """
    if policy is None:
        yield partial(ask_endpoint, settings.writer)
        return
    async with policy.open_engine(settings.episode) as engine:
        gateway = Gateway.from_config(settings.episode, engine, policy.template, policy.longest_context)
        gateway = replace(gateway, reply_tokens=settings.writer.max_tokens, budget=Budget())
        yield partial(_ask_policy, gateway, settings.seed)


async def ask_endpoint(config: WriterConfig, request: Request) -> ExternalReply:
    """Send a request to the model at `writer.url`. A refused request raises TaskError."""
    try:
        return await ExternalModel(config, "writer").ask(request)
    except RequestRefused as error:
        raise TaskError(str(error)) from error


async def _ask_policy(gateway: Gateway, seed: int, request: Request) -> ExternalReply:
    recording = gateway.open_episode(derive_seed(seed, request.messages))
    try:
        reply = await recording.complete(request)
    except ContextFull as error:
        raise TaskError(f"the policy cannot write it: {error} (episode.context_tokens)") from error
    finally:
        recording.end()
    is_truncated = reply.finish == "length"
    return ExternalReply(reply.message, reply.prompt_tokens, reply.completion_tokens, is_truncated)


def check_endpoint(config: WriterConfig, store: Store) -> None:
    """Make one short call, so that a wrong address, key or model name is found before any other work."""
    model = ExternalModel(config, "writer")
    short_replies = config.model_copy(update={"max_tokens": _CHECK_REPLY_TOKENS})
    client = WriterClient(partial(model.ask, retries=0), short_replies, store)
    key = f"{derive_seed(config.url, config.model):012x}"
    try:
        asyncio.run(client.call(key, [Message("user", "Say OK.")]))
    except InfrastructureError as error:
        raise InputError(str(error)) from error
