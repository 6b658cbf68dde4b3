"""This module serves the live page of a run, for `lorimer watch`."""

import asyncio
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from socket import socket

from lorimer.api.servers.listening import bind_socket, serve_application
from lorimer.core.errors import InputError
from lorimer.watch.reading.follower import Follower
from lorimer.watch.reading.index import Index
from lorimer.watch.reading.watched_store import open_watched_store
from lorimer.watch.server import create_application, follow

_LOOPBACK = "127.0.0.1"
# SQLite gives up the GIL for each row. By default, a request would then wait 5 ms a row for the indexer.
_THREAD_SWITCH_SECONDS = 0.0002


def watch_run(location: str, port: int, port_name: str, say: Callable[[str], None]) -> None:
    """Serve the page of a run or an evaluation until the process is interrupted.

    `port_name` is what the caller's user calls the port, for the message that it is taken.
    """
    store = open_watched_store(location)
    try:
        listener = bind_socket(_LOOPBACK, port)
    except InputError as error:
        raise InputError(f"{error}; choose another with {port_name}, where 0 takes any free one") from error
    if not store.names():
        say(f"{store.locate()} holds no run yet. The page will show it once it begins.")

    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    with listener, tempfile.TemporaryDirectory() as folder, closing(Index(Path(folder))) as index:
        asyncio.run(_serve(Follower(store, index), listener, say))


async def _serve(follower: Follower, listener: socket, say: Callable[[str], None]) -> None:
    async with serve_application(create_application(follower), listener) as url:
        say(f"Watching {follower.store.locate()} at {url}/ (Ctrl-C stops the page, and not the run)")
        await follow(follower)
