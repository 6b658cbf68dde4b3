"""This module opens the store that is to be watched, and refuses a location that will never hold a run."""

from pathlib import Path
from typing import Protocol, runtime_checkable

from lorimer.core.errors import InputError
from lorimer.runs import outputs
from lorimer.store.base import Store
from lorimer.store.locations import is_remote, make_absolute, open_store

_MARKERS = {outputs.RUN_FILE, outputs.EVALUATION, outputs.UNFINISHED, outputs.SKIPPED}
_MAX_FOLDERS_SEARCHED = 50


@runtime_checkable
class WatchedStore(Store, Protocol):
    """Folders and S3 offer this beyond Store."""

    def list_documents(self, key: str, recursive: bool) -> dict[str, float]:
        """Return the keys of the JSON files in a folder, with the time at which each was written."""

    def find_last_work_time(self) -> float | None:
        """Return the last time at which a process is known to have held a lock, if a lock is there."""


def open_watched_store(location: str) -> WatchedStore:
    """Open a run or an evaluation, or an empty place in which one may begin."""
    store = open_store(make_absolute(location) if location else location)
    if not isinstance(store, WatchedStore):
        raise InputError(f"{location} cannot be watched, because it is neither a folder nor in S3")
    if not is_remote(location) and not Path(store.locate()).exists():
        raise InputError(
            f"{location} does not exist. Check the path. To wait for a run that has not begun, "
            "make its folder first"
        )

    names = store.names()
    if names and _MARKERS.isdisjoint(names):
        nested = (
            name for name in names[:_MAX_FOLDERS_SEARCHED] if store.exists(f"{name}/{outputs.RUN_FILE}")
        )
        nearest = next(nested, None)
        advice = f"did you mean {location.rstrip('/')}/{nearest}?" if nearest else "give the --out of one"
        raise InputError(f"{location} holds no run and no evaluation; {advice}")
    return store
