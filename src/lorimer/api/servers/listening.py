"""This module holds what the servers need: a socket, a key, and enough open files."""

import os
import secrets
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from lorimer.core.errors import InputError

_BACKLOG = 4096


def bind_socket(host: str, port: int) -> socket.socket:
    """Bind a socket. Servers do so before they load a model, so that a port in use is refused at once."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return listener


@asynccontextmanager
async def serve_application(application: web.Application, listener: socket.socket) -> AsyncIterator[str]:
    """Serve an application on a bound socket while the context is open, and yield its URL."""
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        site = web.SockSite(runner, listener, backlog=_BACKLOG)
        await site.start()
        yield site.name
    finally:
        await runner.cleanup()


def read_or_create_key(variable: str, description: str) -> str:
    """Return the key in an environment variable. If there is none, make one up and print it."""
    key = os.environ.get(variable, "").strip()
    if not key:
        key = secrets.token_urlsafe(24)
        print(f"{variable} is not set, so the {description} is {key}", file=sys.stderr)
    return key
