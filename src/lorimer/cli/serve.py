"""`lorimer serve`."""

import asyncio
import gc
import os
import socket
import sys
from argparse import Namespace
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import uvloop
from aiohttp import web

from lorimer.cli.listening import BACKLOG, allow_many_files, key_from, listen
from lorimer.cli.model_settings import roomy_limits, settings_for
from lorimer.cli.references import weights_at
from lorimer.core.errors import InfrastructureError, InputError
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.server import create_episode_app, create_plain_app
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import ChatTemplate
from lorimer.inference.engine import Engine
from lorimer.inference.settings import KEY_VARIABLE
from lorimer.model.thread import run_beside_model

# A long request makes more short-lived objects than Python's default.
_OBJECTS_PER_COLLECTION = 20_000
_EMBEDDED_CONTEXT, _REMOTE_CONTEXT = 32768, 1 << 20
_PROMPT_SETTINGS = {"thinking", "fenced_fallback"}


def serve(arguments: Namespace) -> None:
    url = arguments.engine_url
    limits = _limits(arguments, {})
    with listen(arguments.host, arguments.port) as listener:
        weights = weights_at(arguments.model, are_loaded=url is None)
        folder = weights.folder
        if weights.card:
            # A trainer of one's own chooses its temperature. A plain endpoint keeps the model's.
            kept = _PROMPT_SETTINGS | {"temperature"} if arguments.plain else _PROMPT_SETTINGS
            limits = _limits(arguments, weights.card.episode.model_dump(include=kept))
        allow_many_files()
        with suppress(KeyboardInterrupt):
            if url is None:
                run_beside_model(_serve(arguments, listener, limits, *_embedded(folder, limits)))
            else:
                uvloop.run(_serve(arguments, listener, limits, _template(folder), None, None))


def _limits(arguments: Namespace, trained_with: dict[str, object]) -> EpisodeConfig:
    defaults = roomy_limits(arguments, _REMOTE_CONTEXT if arguments.engine_url else _EMBEDDED_CONTEXT)
    return settings_for("serve", arguments, ["episode"], {"episode": defaults | trained_with}).episode


def _embedded(folder: Path, limits: EpisodeConfig) -> tuple[ChatTemplate, Engine, int | None]:
    from lorimer.inference.embedded.engine import EmbeddedEngine
    from lorimer.model.policy import Policy

    policy = Policy(folder, limits.context_tokens)
    engine = EmbeddedEngine(policy, limits.cache_tokens)
    return ChatTemplate(policy.tokenizer, policy.stop_tokens), engine, policy.longest_context


def _template(folder: Path) -> ChatTemplate:
    from lorimer.gateway.template import load_template

    return load_template(folder)


async def _serve(
    arguments: Namespace,
    listener: socket.socket,
    limits: EpisodeConfig,
    template: ChatTemplate,
    engine: Engine | None,
    longest_context: int | None,
) -> None:
    async with AsyncExitStack() as stack:
        if engine is None:
            from lorimer.inference.remote import connect_engine

            engine_key = os.environ.get(KEY_VARIABLE)
            remote = connect_engine(
                arguments.engine_url,
                engine_key,
                arguments.engine_model or arguments.model,
                template.stop_tokens,
            )
            try:
                engine = await stack.enter_async_context(remote)
            except InfrastructureError as error:
                raise InputError(str(error)) from error
            longest_context = engine.longest_context
            print(f"sampling from the engine's model {engine.model}", file=sys.stderr)
        gateway = Gateway.from_config(limits, engine, template, longest_context)
        if arguments.plain:
            application = create_plain_app(
                gateway, key_from("LORIMER_API_KEY", "key"), Path(arguments.model).name
            )
        else:
            application = create_episode_app(
                gateway, key_from("LORIMER_ADMIN_KEY", "admin key"), arguments.keep_finished
            )
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        site = web.SockSite(runner, listener, backlog=BACKLOG)
        await site.start()
        gc.freeze()  # or each full collection would pause every episode to walk torch and transformers
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        print(
            f"serving {arguments.model} at {site.name}, {gateway.context_tokens:,} tokens of context",
            file=sys.stderr,
        )
        await asyncio.Event().wait()
