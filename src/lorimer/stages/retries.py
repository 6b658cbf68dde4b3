"""Trying a stage again. It does that by itself: some releases of Kubeflow ignore retries inside a loop."""

import time
from collections.abc import Callable
from typing import TypeVar

from lorimer.errors import Hopeless, InputError, LorimerError, Preempted
from lorimer.progress import Progress

T = TypeVar("T")

_RETRY_SECONDS = 10.0
_MOST_PREEMPTIONS = 20


def with_retries(
    work: Callable[[], T], name: str, retries: int, progress: Progress, done: Callable[[], int] = lambda: 0
) -> T:
    """`done` measures what is stored. Only failures with nothing more done between them add up."""
    failures = preemptions = most = 0
    while True:
        try:
            return work()
        except (LorimerError, OSError) as error:
            if not retries or isinstance(error, InputError | Hopeless):
                raise
            if (now := done()) > most:
                failures, preemptions, most = 0, 0, now
            preemptions += isinstance(error, Preempted)
            failures += not isinstance(error, Preempted)
            if failures > retries or preemptions > _MOST_PREEMPTIONS:
                raise
            progress.warn(f"{name} failed, and will try again: {error}")
        time.sleep(_RETRY_SECONDS * max(failures, 1))
