"""The model stays on the thread that loaded it, and the event loop moves aside.

Each thread that calls torch gets OpenMP workers of its own. Once those outnumber the cores they
sleep between operations, which nearly doubles the time of a decoding step.
"""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_Jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
_jobs: ContextVar[_Jobs] = ContextVar("jobs")


def run_beside_model(main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, while this thread does the work handed to `call_on_model_thread`."""
    jobs: _Jobs = SimpleQueue()
    started: Future[asyncio.Task[T]] = Future()

    async def start() -> T:
        _jobs.set(jobs)
        started.set_result(task := asyncio.create_task(main))
        return await task

    with ThreadPoolExecutor(1, "episodes") as helper:
        outcome = helper.submit(asyncio.run, start())
        outcome.add_done_callback(lambda _: jobs.put(None))
        try:
            while job := jobs.get():
                _do(*job)
        except KeyboardInterrupt:
            task = started.result()
            with suppress(RuntimeError):  # the loop has just ended by itself
                task.get_loop().call_soon_threadsafe(task.cancel)
            raise
    return outcome.result()


async def call_on_model_thread(work: Callable[[], T]) -> T:
    result: Future[T] = Future()
    _jobs.get().put((work, result))
    return await asyncio.wrap_future(result)


def _do(work: Callable[[], T], result: Future[T]) -> None:
    if result.set_running_or_notify_cancel():
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)
