"""This module serves the gateway alone: with episodes for another trainer, or as a plain chat endpoint."""

import asyncio
import gc
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uvloop

from lorimer.api.argument_names import ArgumentNames
from lorimer.api.references import resolve_model
from lorimer.api.servers.listening import (
    bind_socket,
    read_or_create_key,
    serve_application,
)
from lorimer.api.settings import build_settings, choose_generous_limits, sets_context
from lorimer.core.errors import InfrastructureError, InputError
from lorimer.core.open_files import raise_open_file_limit
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.server import create_episode_app, create_plain_app
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import ChatTemplate, build_template, load_template
from lorimer.inference.settings import KEY_VARIABLE
from lorimer.metrics.endpoint import serve_metrics
from lorimer.model.loading.requirements import fit_context
from lorimer.model.thread import run_beside_model

# A long request makes many more short-lived objects than Python's default threshold allows for.
_GC_THRESHOLD = 20_000
_EMBEDDED_CONTEXT_TOKENS = 32768
_REMOTE_CONTEXT_TOKENS = 1 << 20
# A trained model keeps these settings from its card, because they shape its prompts.
_PROMPT_SETTINGS = {"thinking", "fenced_fallback", "image_edge", "max_images"}


@dataclass(frozen=True)
class GatewayOptions:
    """Gateway options say which model to serve, where, and in which mode."""

    model: str
    host: str
    port: int
    engine_url: str | None
    """A model server to sample from. Without one, the model is loaded into this process."""
    engine_model: str | None
    """The name of the model on that server, if it has several."""
    is_plain: bool
    """Whether to be an ordinary endpoint, with one key and no episodes."""
    keep_finished: int
    """How many finished episodes stay readable."""
    overrides: Sequence[str]
    names: ArgumentNames


def serve_gateway(options: GatewayOptions) -> None:
    """Serve until the process is interrupted."""
    limits = _build_limits(options, {})  # A wrong setting is refused before a model is fetched.
    serve_metrics()
    with bind_socket(options.host, options.port) as listener:
        files = resolve_model(options.model, options.names, with_weights=options.engine_url is None)
        if files.card:
            # Another trainer chooses its own temperature. A plain endpoint keeps the model's.
            inherited = _PROMPT_SETTINGS | {"temperature"} if options.is_plain else _PROMPT_SETTINGS
            limits = _build_limits(options, files.card.episode.model_dump(include=inherited))

        raise_open_file_limit()
        with suppress(KeyboardInterrupt):
            if options.engine_url is None:
                _serve_embedded(options, listener, limits, files.folder)
            else:
                template = load_template(files.folder)
                uvloop.run(_serve_remote(options, options.engine_url, listener, limits, template))


def _build_limits(options: GatewayOptions, trained_with: Mapping[str, object]) -> EpisodeConfig:
    max_context = _REMOTE_CONTEXT_TOKENS if options.engine_url else _EMBEDDED_CONTEXT_TOKENS
    defaults = {**choose_generous_limits(options.overrides, options.names, max_context), **trained_with}
    config = build_settings(
        options.overrides, options.names, ["episode"], {"episode": defaults}, options.model
    )
    return config.episode


def _serve_embedded(
    options: GatewayOptions, listener: socket.socket, limits: EpisodeConfig, folder: Path
) -> None:
    from lorimer.inference.embedded.engine import EmbeddedEngine  # These import torch.
    from lorimer.model.policy import Policy

    is_chosen = sets_context(options.overrides, options.names)
    fit_context(folder, limits.context_tokens, is_chosen, partial(print, file=sys.stderr))
    policy = Policy(folder, limits.context_tokens)
    engine = EmbeddedEngine(policy, limits.cache_tokens)
    template = build_template(policy)

    async def serve() -> None:
        await _serve(options, listener, Gateway.from_config(limits, engine, template, policy.longest_context))

    run_beside_model(serve())


async def _serve_remote(
    options: GatewayOptions, url: str, listener: socket.socket, limits: EpisodeConfig, template: ChatTemplate
) -> None:
    from lorimer.inference.remote import connect_engine

    model = options.engine_model or options.model
    async with AsyncExitStack() as stack:
        connection = connect_engine(url, os.environ.get(KEY_VARIABLE), model, template.stop_tokens)
        try:
            engine = await stack.enter_async_context(connection)
        except InfrastructureError as error:
            raise InputError(str(error)) from error
        is_too_long = limits.clamp_context(engine.longest_context) < limits.context_tokens
        if is_too_long and sets_context(options.overrides, options.names):
            raise InputError(f"{url} takes {engine.longest_context} tokens; lower episode.context_tokens")
        print(f"sampling from the engine's model {engine.model}", file=sys.stderr)
        await _serve(options, listener, Gateway.from_config(limits, engine, template, engine.longest_context))


async def _serve(options: GatewayOptions, listener: socket.socket, gateway: Gateway) -> None:
    if options.is_plain:
        key = read_or_create_key("LORIMER_API_KEY", "key")
        application = create_plain_app(gateway, key, Path(options.model).name)
    else:
        key = read_or_create_key("LORIMER_ADMIN_KEY", "admin key")
        application = create_episode_app(gateway, key, options.keep_finished)

    async with serve_application(application, listener) as url:
        # Otherwise each full collection would pause every episode to walk torch and transformers.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)
        print(
            f"serving {options.model} at {url}, {gateway.context_tokens:,} tokens of context", file=sys.stderr
        )
        await asyncio.Event().wait()
