"""This module handles SIGTERM, which a process gets when its machine or pod is about to be taken away."""

import signal
import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

terminated = threading.Event()


def stop_on_sigterm() -> None:
    """Make SIGTERM stop the process as Ctrl-C does, and set `terminated`."""
    terminated.clear()
    signal.signal(signal.SIGTERM, _handle_sigterm)


def _handle_sigterm(number: int, frame: FrameType | None) -> None:
    is_first = not terminated.is_set()
    terminated.set()

    # asyncio's handler for SIGINT lets sandboxes clean up. A shell's background job has no handler.
    sigint_handler = signal.getsignal(signal.SIGINT)
    loop = _find_running_loop()
    if callable(sigint_handler):
        sigint_handler(number, frame)
    elif is_first and loop:
        # If KeyboardInterrupt were raised here, it could land in a finalizer, which would drop it.
        loop.call_soon_threadsafe(signal.default_int_handler, number, frame)
    else:
        raise KeyboardInterrupt


def _find_running_loop() -> "AbstractEventLoop | None":
    """Return the running event loop, without importing asyncio, which a signal may have interrupted."""
    try:
        loop: AbstractEventLoop = sys.modules["asyncio"].get_running_loop()
    except (KeyError, AttributeError, RuntimeError):
        return None
    return loop
