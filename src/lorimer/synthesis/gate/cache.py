"""This module remembers which tasks have passed the gate, so that a retry or a later run skips them."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from lorimer.core.records import Document
from lorimer.store.base import Store
from lorimer.store.documents import save
from lorimer.tasks.files.contents import hash_task

_FOLDER = "gate"
# Raise this whenever the gate becomes stricter, so that passes of the weaker gate no longer count.
_GATE_VERSION = 2


class GateCache:
    """The cache holds one empty document for each pass. Failures are not kept: their cause may go away.

    It reads all of `stores`, and writes to the first. `conditions` describes everything besides the task
    that a result depends on, such as the sandbox's settings.
    """

    def __init__(self, stores: Sequence[Store], conditions: str) -> None:
        self.hits = 0
        self._store = stores[0]
        self._conditions = conditions
        self._own_keys = set(self._store.names(_FOLDER))
        self._all_keys = self._own_keys.union(*(store.names(_FOLDER) for store in stores[1:]))

    def make_key(self, folder: Path, is_eval_only: bool) -> str:
        conditions = hashlib.sha256(f"{_GATE_VERSION} {is_eval_only} {self._conditions}".encode()).hexdigest()
        return f"{hash_task(folder)}-{conditions[:12]}.json"

    def has(self, key: str) -> bool:
        """Return whether the task with this key has passed before, and if so count a hit."""
        is_hit = key in self._all_keys
        if is_hit:
            self.hits += 1
        return is_hit

    def add(self, key: str) -> None:
        if key not in self._own_keys:
            save(self._store, f"{_FOLDER}/{key}", Document())
