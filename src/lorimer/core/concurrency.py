"""Running coroutines side by side."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

from lorimer.core.errors import LorimerError

T = TypeVar("T")


async def gather_or_cancel(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but when one fails the others have been stopped before its error is raised."""
    async with task_group() as group:
        tasks = [group.create_task(one) for one in work]
    return [task.result() for task in tasks]


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Raises the first failure as itself, not in a group."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


@contextmanager
def send_heartbeats(sign: Callable[[], None], seconds: float) -> Iterator[None]:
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
