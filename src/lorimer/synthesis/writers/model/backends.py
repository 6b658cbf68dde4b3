"""Who writes: a model at an endpoint, or the policy."""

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
from lorimer.gateway.recording import Budget, ContextFull
from lorimer.store.base import Store
from lorimer.synthesis.settings import SynthesisSettings, WriterConfig
from lorimer.synthesis.writers.model.client import Ask, WriterClient

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler


async def ask_endpoint(config: WriterConfig, request: Request) -> ExternalReply:
    """Send a request to the model at `writer.url`. A refused request raises TaskError."""
    try:
        return await ExternalModel(config, "writer").ask(request)
    except RequestRefused as error:
        raise TaskError(str(error)) from error


@asynccontextmanager
async def connect_to_writer(config: SynthesisSettings, policy: "Sampler | None") -> AsyncIterator[Ask]:
    """A request that will not do for one task raises TaskError."""
    if policy is None:
        yield partial(ask_endpoint, config.writer)
        return
    async with policy.open_engine(config.episode) as engine:
        gateway = Gateway.from_config(config.episode, engine, policy.template, policy.longest_context)
        gateway = replace(gateway, reply_tokens=config.writer.max_tokens, budget=Budget())

        async def ask_policy(request: Request) -> ExternalReply:
            recording = gateway.open_episode(derive_seed(config.seed, request.messages))
            try:
                reply = await recording.complete(request)
            except ContextFull as full:
                raise TaskError(f"the policy cannot write it: {full} (episode.context_tokens)") from full
            finally:
                recording.end()
            return ExternalReply(
                reply.message, reply.prompt_tokens, reply.completion_tokens, reply.finish == "length"
            )

        yield ask_policy


def check_endpoint(config: WriterConfig, store: Store) -> None:
    """One short call, so that a wrong address, key or name is found before any other work."""
    model, brief = ExternalModel(config, "writer"), config.model_copy(update={"max_tokens": 16})
    caller = WriterClient(lambda request: model.ask(request, retries=0), brief, store)
    try:
        asyncio.run(
            caller.call(f"{derive_seed(config.url, config.model):012x}", [Message("user", "Say OK.")])
        )
    except InfrastructureError as error:
        raise InputError(str(error)) from error
