"""This module runs coroutines concurrently, and sends heartbeats from a background thread."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

from lorimer.core.errors import LorimerError

T = TypeVar("T")


async def gather_or_cancel(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run coroutines like `asyncio.gather`. If one fails, stop the others before raising its error."""
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
    return [task.result() for task in tasks]


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Open a TaskGroup that raises its first failure directly, instead of in an ExceptionGroup."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__  # Recovery looks for a damaged file among the causes.


@contextmanager
def send_heartbeats(send: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `send` at this interval, from a thread, while the block runs.

    The first call is made before the block starts, and may raise. A later call that fails is skipped.
    """
    stopped = threading.Event()

    def keep_sending() -> None:
        while not stopped.wait(seconds):
            with suppress(LorimerError, OSError):
                send()

    send()
    thread = threading.Thread(target=keep_sending, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
