"""Signs of life, given from a thread while the main one works."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from lorimer.core.errors import LorimerError


@contextmanager
def repeating(sign: Callable[[], None], seconds: float) -> Iterator[None]:
    """The first is given before the block starts, and may raise. A later one that fails is only missed."""
    stopped = threading.Event()

    def go_on() -> None:
        while not stopped.wait(seconds):
            with suppress(LorimerError, OSError):
                sign()

    sign()
    thread = threading.Thread(target=go_on, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
