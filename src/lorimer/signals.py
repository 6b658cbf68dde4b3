"""SIGTERM, which is how a machine that is about to be taken away says so."""

import signal
import threading
from types import FrameType

terminated = threading.Event()


def stop_on_sigterm() -> None:
    terminated.clear()
    signal.signal(signal.SIGTERM, _stop_as_for_ctrl_c)


def _stop_as_for_ctrl_c(number: int, frame: FrameType | None) -> None:
    """asyncio's handler lets sandboxes clean up. A shell's background job has none: it ignores SIGINT."""
    terminated.set()
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(number, frame)
