"""This module keeps the model on the thread that loaded it, and moves the event loop to another thread.

Each thread that calls torch gets OpenMP workers of its own. Once those outnumber the cores they sleep
between operations, which nearly doubles the time of a decoding step.
"""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

# A job is a function and the future for its result. None means that the event loop has ended.
_JobQueue = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
_job_queue: ContextVar[_JobQueue] = ContextVar("job_queue")


def run_beside_model(main: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine as `asyncio.run` does, while this thread serves `call_on_model_thread`."""
    jobs: _JobQueue = SimpleQueue()
    main_task: Future[asyncio.Task[T]] = Future()

    async def start() -> T:
        _job_queue.set(jobs)
        task = asyncio.create_task(main)
        main_task.set_result(task)
        return await task

    with ThreadPoolExecutor(1, "episodes") as loop_thread:
        outcome = loop_thread.submit(asyncio.run, start())
        outcome.add_done_callback(lambda _: jobs.put(None))
        try:
            while job := jobs.get():
                _run_job(*job)
        except KeyboardInterrupt:
            task = main_task.result()
            with suppress(RuntimeError):  # the loop has just ended by itself
                task.get_loop().call_soon_threadsafe(task.cancel)
            raise
    return outcome.result()


async def call_on_model_thread(work: Callable[[], T]) -> T:
    """Call a function on the model's thread. The caller must be running under `run_beside_model`."""
    result: Future[T] = Future()
    _job_queue.get().put((work, result))
    return await asyncio.wrap_future(result)


def _run_job(work: Callable[[], T], result: Future[T]) -> None:
    if result.set_running_or_notify_cancel():
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)
