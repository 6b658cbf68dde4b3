"""This module tells whether a process is working in a store, without writing to that store."""

import time
from typing import Protocol, runtime_checkable

from lorimer.core.errors import Busy
from lorimer.store.base import Store

# A live process renews its lock in S3 twice within this time. A killed one leaves its lock behind.
_WATCH_SECONDS = 12.0
_POLL_SECONDS = 0.5


@runtime_checkable
class ShowsWork(Protocol):
    """The built-in stores offer this beyond Store."""

    def find_last_work_time(self) -> float | None:
        """Return when a process was last seen to hold one of the store's locks."""


def is_in_use(store: Store, known_lock: str) -> bool:
    """Tell whether any lock is held. Another package's store can only be asked for the `known_lock`."""
    if isinstance(store, ShowsWork):
        return _is_renewing_a_lock(store)
    try:
        with store.lock(known_lock):
            return False
    except Busy:
        return True


def _is_renewing_a_lock(store: ShowsWork) -> bool:
    first_time = store.find_last_work_time()
    deadline = time.monotonic() + _WATCH_SECONDS
    while first_time is not None and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        last_time = store.find_last_work_time()
        if last_time is None:
            return False
        if last_time > first_time:
            return True
    return False
