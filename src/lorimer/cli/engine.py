"""`lorimer engine`."""

import asyncio
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from argparse import Namespace
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext, suppress
from pathlib import Path

from aiohttp import web

from lorimer.cli.listening import BACKLOG, allow_many_files, key_from, listen
from lorimer.cli.model_settings import settings_for
from lorimer.cli.references import weights_at
from lorimer.config.whole import Config
from lorimer.core.mounts import load_mounted_variables
from lorimer.gateway.template import load_template
from lorimer.inference.server.app import Backend, ModelServer
from lorimer.inference.server.lease import find_lease, reporting_damage, wait_for_expiry
from lorimer.inference.server.vllm_backend import run_vllm_backend
from lorimer.inference.settings import KEY_VARIABLE, BackendOptions
from lorimer.model.loading.source import locate_model
from lorimer.model.thread import run_beside_model
from lorimer.runs.run import Run
from lorimer.store.base import Store
from lorimer.store.locations import open_store

_GRACE_SECONDS = 15


def engine(arguments: Namespace) -> None:
    load_mounted_variables()
    reporting: AbstractContextManager[None] = nullcontext()
    if arguments.run:
        run = Run(open_store(arguments.run))
        if (lease := find_lease(run.store)) is None or lease.server != arguments.lease:
            print("no stage wants this server any more", file=sys.stderr)
            return
        config, key = run.config, lease.key
        reporting = reporting_damage(run.store, lease.server)
        threading.Thread(target=_stop_with_lease, args=[run.store, lease.server], daemon=True).start()
    else:
        config, key = (
            settings_for("engine", arguments, ["engine", "episode", "train"], {}),
            key_from(KEY_VARIABLE, "key"),
        )
    allow_many_files()
    with reporting, listen(arguments.host, arguments.port) as listener, suppress(KeyboardInterrupt):
        if arguments.run or arguments.revision:
            folder = locate_model(arguments.model, arguments.revision)
        else:
            folder = weights_at(arguments.model).folder
        embedded = None if config.engine.is_vllm else _embedded(folder, config)
        run_beside_model(_serve(listener, embedded, folder, config, arguments.model, key))


def _embedded(folder: Path, config: Config) -> Backend:
    from lorimer.inference.server.embedded_backend import EmbeddedBackend

    return EmbeddedBackend(folder, _backend_options(config))


def _backend_options(config: Config) -> BackendOptions:
    return BackendOptions(
        context_tokens=config.episode.context_tokens,
        cache_tokens=config.episode.cache_tokens,
        temperature=config.episode.temperature,
        precision=config.train.precision,
        lora_rank=config.train.lora_rank,
    )


async def _serve(
    listener: socket.socket, backend: Backend | None, folder: Path, config: Config, location: str, key: str
) -> None:
    async with AsyncExitStack() as stack:
        backend = backend or await stack.enter_async_context(
            run_vllm_backend(folder, config.engine, _backend_options(config))
        )
        inbox = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lorimer-")), "sent")
        server = ModelServer(backend, load_template(folder).encode_text, location, key, inbox)
        runner = web.AppRunner(server.application(), access_log=None, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        site = web.SockSite(runner, listener, backlog=BACKLOG)
        await site.start()
        print(f"serving {location} at {site.name}", file=sys.stderr)
        await asyncio.Event().wait()


def _stop_with_lease(store: Store, server: str) -> None:
    try:
        wait_for_expiry(store, server)
    finally:
        print("no stage renews this server's lease", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os._exit(0)  # a download or a stuck GPU must not keep the pod
