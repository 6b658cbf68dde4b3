"""This module runs a model server, either for a user or for the run that started it."""

import asyncio
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lorimer.api.argument_names import ArgumentNames
from lorimer.api.references import resolve_model
from lorimer.api.servers.listening import (
    bind_socket,
    read_or_create_key,
    serve_application,
)
from lorimer.api.settings import build_settings
from lorimer.config.whole import Config
from lorimer.core.open_files import raise_open_file_limit
from lorimer.gateway.template import load_template
from lorimer.inference.server.app import Backend, ModelServer
from lorimer.inference.server.lease import find_lease, reporting_damage, wait_for_expiry
from lorimer.inference.server.vllm_backend import run_vllm_backend
from lorimer.inference.settings import KEY_VARIABLE, BackendOptions
from lorimer.metrics.endpoint import serve_metrics
from lorimer.model.loading.requirements import fit_context
from lorimer.model.loading.source import locate_model
from lorimer.model.thread import run_beside_model
from lorimer.runs.run import Run
from lorimer.store.base import Store
from lorimer.store.locations import open_store

_SHUTDOWN_GRACE_SECONDS = 15


@dataclass(frozen=True)
class ModelServerOptions:
    """Model server options say which model to serve, and where."""

    model: str
    revision: str | None
    host: str
    port: int
    names: ArgumentNames


def serve_model(options: ModelServerOptions, overrides: Sequence[str]) -> None:
    """Serve a model until the process is interrupted."""
    config = build_settings(overrides, options.names, ["engine", "episode", "train"], model=options.model)
    key = read_or_create_key(KEY_VARIABLE, "key")
    with suppress(KeyboardInterrupt):
        _run_server(options, config, key, may_name_run=not options.revision)


def serve_model_for_run(options: ModelServerOptions, run_location: str, lease_name: str | None) -> None:
    """Serve a model with a run's settings, for as long as one of its stages renews the server's lease."""
    run = Run(open_store(run_location))
    lease = find_lease(run.store)
    if lease is None or lease.server != lease_name:
        print("no stage wants this server any more", file=sys.stderr)
        return

    has_expired = threading.Event()
    watching = partial(_exit_when_lease_expires, run.store, lease.server, has_expired)
    threading.Thread(target=watching, daemon=True).start()
    try:
        with reporting_damage(run.store, lease.server):
            _run_server(options, run.config, lease.key, may_name_run=False)
    except KeyboardInterrupt:
        # Kubernetes replaces only a pod that has failed, so an evicted server must not exit with 0.
        if not has_expired.is_set():
            raise


def _run_server(options: ModelServerOptions, config: Config, key: str, may_name_run: bool) -> None:
    raise_open_file_limit()
    serve_metrics()
    with bind_socket(options.host, options.port) as listener:
        if may_name_run:
            folder = resolve_model(options.model, options.names).folder
        else:
            folder = locate_model(options.model, options.revision)
        episode = config.episode
        fit_context(
            folder, episode.context_tokens, episode.is_context_chosen, partial(print, file=sys.stderr)
        )
        backend = None if config.engine.is_vllm else _load_embedded_backend(folder, config)
        run_beside_model(_serve(listener, backend, folder, config, options.model, key))


def _load_embedded_backend(folder: Path, config: Config) -> Backend:
    from lorimer.inference.server.embedded_backend import EmbeddedBackend  # This imports torch.

    return EmbeddedBackend(folder, _build_backend_options(config))


def _build_backend_options(config: Config) -> BackendOptions:
    return BackendOptions(
        context_tokens=config.episode.context_tokens,
        cache_tokens=config.episode.cache_tokens,
        temperature=config.episode.temperature,
        precision=config.train.precision,
        lora_rank=config.train.lora_rank,
        returns_routing=config.train.replay_routing,
        max_images=config.episode.max_images,
    )


async def _serve(
    listener: socket.socket, backend: Backend | None, folder: Path, config: Config, model: str, key: str
) -> None:
    """Serve from the given backend, or start vLLM if there is none."""
    async with AsyncExitStack() as stack:
        if backend is None:
            vllm = run_vllm_backend(folder, config.engine, _build_backend_options(config))
            backend = await stack.enter_async_context(vllm)
        received_weights = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lorimer-")), "sent")
        server = ModelServer(backend, load_template(folder).encode_text, model, key, received_weights)

        url = await stack.enter_async_context(serve_application(server.application(), listener))
        print(f"serving {model} at {url}", file=sys.stderr)
        await asyncio.Event().wait()


def _exit_when_lease_expires(store: Store, server: str, has_expired: threading.Event) -> None:
    try:
        wait_for_expiry(store, server)
    finally:
        has_expired.set()
        print("no stage renews this server's lease", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_SHUTDOWN_GRACE_SECONDS)
        os._exit(0)  # A download or a stuck GPU must not keep the pod alive.
