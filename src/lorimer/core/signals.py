"""SIGTERM, which is how a machine that is about to be taken away says so."""

import signal
import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

terminated = threading.Event()


def stop_on_sigterm() -> None:
    terminated.clear()
    signal.signal(signal.SIGTERM, _stop_as_for_ctrl_c)


def _stop_as_for_ctrl_c(number: int, frame: FrameType | None) -> None:
    """asyncio's handler lets sandboxes clean up. A shell's background job has none: it ignores SIGINT."""
    is_first = not terminated.is_set()
    terminated.set()
    if callable(handler := signal.getsignal(signal.SIGINT)):
        handler(number, frame)
    elif is_first and (loop := _running_loop()):
        # Raised from here, it could land in a finalizer, which would drop it.
        loop.call_soon_threadsafe(signal.default_int_handler, number, frame)
    else:
        raise KeyboardInterrupt


def _running_loop() -> "AbstractEventLoop | None":
    """A signal may interrupt an import of asyncio, so this starts none."""
    try:
        loop: AbstractEventLoop = sys.modules["asyncio"].get_running_loop()
    except (KeyError, AttributeError, RuntimeError):
        return None
    return loop
