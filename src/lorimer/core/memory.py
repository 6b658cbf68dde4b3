"""This module controls when freed memory goes back to the system, and explains running out of it."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from lorimer.core.errors import NonRetryableError

# These are torch's messages on CUDA and on a CPU, where the error has no class of its own.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
# These are options of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse.

    By default it returns each large tensor's pages to the system, and the next tensor faults them in again.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """Return to the system the freed memory that glibc has kept."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        malloc_trim(0)


@contextmanager
def explain_out_of_memory(remedy: str) -> Iterator[None]:
    """Turn running out of memory in the block into an error that says what to change."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or any(phrase in str(error) for phrase in _OUT_OF_MEMORY):
            raise NonRetryableError(f"out of memory; {remedy}") from error
        raise
