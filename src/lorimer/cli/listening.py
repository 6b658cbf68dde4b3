"""For commands that are servers."""

import os
import resource
import secrets
import socket
import sys
from contextlib import suppress

from lorimer.core.errors import InputError

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    """Bound before the model loads, so that a port in use is refused at once."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return listener


def allow_many_files() -> None:
    """Each open connection takes a file, and many systems start a process with only 1,024."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def key_from(variable: str, name: str) -> str:
    if key := os.environ.get(variable, "").strip():
        return key
    key = secrets.token_urlsafe(24)
    print(f"{variable} is not set, so the {name} is {key}", file=sys.stderr)
    return key
