"""This module shares a machine among episodes, so that none scores lower because of the others' load."""

import asyncio
import math
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import psutil

_MEGABYTE = 1 << 20
# The rest is for the engine's cache and for the tasks' own commands.
_MEMORY_SHARE_FOR_HARNESSES = 0.7
_COMMANDS_PER_CORE = 4


class ResourceLimiter:
    """A ResourceLimiter limits how many commands and black-box harnesses run at once.

    Remote sandboxes have no limit. They use nothing of this machine, and their cluster schedules them.
    """

    def __init__(self, has_remote_sandboxes: bool = False) -> None:
        cores = sys.maxsize if has_remote_sandboxes else len(os.sched_getaffinity(0))
        free_bytes = math.inf if has_remote_sandboxes else psutil.virtual_memory().available

        # A batch's replies end together. If all their commands ran at once, they would time each other out.
        self.commands = asyncio.Semaphore(_COMMANDS_PER_CORE * cores)
        self._starting_harnesses = asyncio.Semaphore(cores + 1)
        self._total_mb = free_bytes * _MEMORY_SHARE_FOR_HARNESSES / _MEGABYTE
        self._reserved_mb = 0
        self._memory_freed = asyncio.Event()

    @asynccontextmanager
    async def reserve_for_harness(self, memory_mb: int) -> AsyncIterator[Callable[[], None]]:
        """Wait until a harness has memory, and a core to start on.

        This yields a function to call once the harness has started, which frees the core for the next one.
        """
        # One harness is always let in, however much memory it asks for.
        while self._reserved_mb and self._reserved_mb + memory_mb > self._total_mb:
            self._memory_freed.clear()
            await self._memory_freed.wait()
        self._reserved_mb += memory_mb
        is_starting = False

        def mark_started() -> None:
            nonlocal is_starting
            if is_starting:
                is_starting = False
                self._starting_harnesses.release()

        try:
            await self._starting_harnesses.acquire()
            is_starting = True
            yield mark_started
        finally:
            mark_started()
            self._reserved_mb -= memory_mb
            self._memory_freed.set()
