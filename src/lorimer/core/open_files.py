"""This module raises the limit on open files. Each episode in flight holds several, as does a connection."""

import resource
from contextlib import suppress


def raise_open_file_limit() -> None:
    """Allow as many open files as possible. The usual limit is only 1,024."""
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
