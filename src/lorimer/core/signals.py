"""This module handles Ctrl-C, and SIGTERM, which a process gets when its machine or pod is about to go."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

terminated = threading.Event()


def stop_on_sigterm() -> None:
    """Make SIGTERM stop the process as Ctrl-C does, and set `terminated`."""
    terminated.clear()
    signal.signal(signal.SIGTERM, _handle_sigterm)


@contextmanager
def postpone_ctrl_c(announce: Callable[[], None]) -> Iterator[None]:
    """Stop only after the block at a first Ctrl-C. A second one, or SIGTERM, stops it at once."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    was_pressed = False

    def handle_ctrl_c(number: int, frame: FrameType | None) -> None:
        nonlocal was_pressed
        if was_pressed or terminated.is_set():
            raise KeyboardInterrupt
        was_pressed = True
        announce()

    signal.signal(signal.SIGINT, handle_ctrl_c)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if was_pressed:
        raise KeyboardInterrupt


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
