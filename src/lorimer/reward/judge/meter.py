"""This module counts a judge's calls and tokens over a whole run, through restarts and across processes.

A run may judge a million episodes, so each process keeps one running total in the store, and not its calls.
"""

import threading
import uuid

from lorimer.core.records import Document
from lorimer.core.records.calls import ModelUsage
from lorimer.store.base import Store
from lorimer.store.documents import load, save

USAGE_FOLDER = "judge-usage"


class StoredUsage(Document):
    """A StoredUsage holds what the judge has used for one process."""

    usage: ModelUsage


class JudgeMeter:
    """A JudgeMeter counts what the judge uses for this process. With a store, it also knows of the others."""

    def __init__(self, store: Store | None = None) -> None:
        self.usage = ModelUsage()
        self._store = store
        self._file_name = f"{uuid.uuid4().hex}.json"
        self._saved_usage = self.usage
        self._saving = threading.Lock()

    def save(self) -> None:
        """Store the total if it has grown. Threads that wait here together share one write."""
        with self._saving:
            usage = self.usage
            if self._store and usage != self._saved_usage:
                save(self._store, f"{USAGE_FOLDER}/{self._file_name}", StoredUsage(usage=usage))
                self._saved_usage = usage

    def count_other_tokens(self) -> int:
        """Return the tokens that the judge has used for other processes, earlier ones included."""
        if self._store is None:
            return 0
        return load_judge_usage(self._store, without=self._file_name).tokens


def load_judge_usage(store: Store, without: str = "") -> ModelUsage:
    """Return all that the judge has used for a run or an evaluation, apart from the file `without`."""
    names = [name for name in store.names(USAGE_FOLDER) if name.endswith(".json") and name != without]
    return sum((load(store, f"{USAGE_FOLDER}/{name}", StoredUsage).usage for name in names), ModelUsage())
