"""One thread for the model's work, which keeps the event loop free for sandboxes."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")


def on_model_thread(work: Callable[[], T]) -> Future[T]:
    return _executor.submit(work)
