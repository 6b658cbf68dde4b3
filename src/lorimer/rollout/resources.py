"""Sharing this machine among episodes, so that none is scored down for the load of the others."""

import asyncio
import math
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import psutil

_MEGABYTE = 1 << 20
# The rest is for the engine's cache and for the tasks' own commands.
_SHARE_FOR_HARNESSES = 0.7


class ResourceLimiter:
    def __init__(self, is_elsewhere: bool = False) -> None:
        """Sandboxes that are elsewhere take nothing of this machine, and their cluster shares out its own."""
        cores = sys.maxsize if is_elsewhere else len(os.sched_getaffinity(0))
        # A batch's replies end together; run all at once, their commands would time out on each other.
        self.commands = asyncio.Semaphore(4 * cores)
        self._starts = asyncio.Semaphore(cores + 1)
        free = math.inf if is_elsewhere else psutil.virtual_memory().available
        self._memory_mb = free * _SHARE_FOR_HARNESSES / _MEGABYTE
        self._taken_mb = 0
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def for_harness(self, memory_mb: int) -> AsyncIterator[Callable[[], None]]:
        """Waits for memory and for a core to start on. Yields what to call once the harness has started."""
        while self._taken_mb and self._taken_mb + memory_mb > self._memory_mb:
            self._freed.clear()
            await self._freed.wait()
        self._taken_mb += memory_mb
        is_starting = False

        def has_started() -> None:
            nonlocal is_starting
            if is_starting:
                is_starting = False
                self._starts.release()

        try:
            is_starting = await self._starts.acquire()
            yield has_started
        finally:
            has_started()
            self._taken_mb -= memory_mb
            self._freed.set()
