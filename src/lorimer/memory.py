"""Handing freed memory back to the system."""

import ctypes


def release_freed_memory() -> None:
    """glibc otherwise keeps it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
