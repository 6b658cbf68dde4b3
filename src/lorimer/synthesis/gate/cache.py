"""Tasks that have passed the gate, so that a later run, or a retry, need not play them again."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from lorimer.core.records import Document
from lorimer.store.base import Store
from lorimer.store.documents import save
from lorimer.tasks.files.contents import hash_task

_FOLDER = "gate"
# Raise it whenever the gate becomes stricter, so that no task is let through on a weaker gate's word.
_GATE_VERSION = 2


class GateCache:
    """A failure is not kept, since its cause may pass. `conditions` is all else that a result depends on."""

    def __init__(self, stores: Sequence[Store], conditions: str) -> None:
        """It reads all the stores, and writes to the first."""
        self._store, self._conditions = stores[0], conditions
        self._own, *others = (set(store.names(_FOLDER)) for store in stores)
        self._known = self._own.union(*others)
        self.hits = 0

    def make_key(self, folder: Path, is_eval_only: bool) -> str:
        conditions = hashlib.sha256(f"{_GATE_VERSION} {is_eval_only} {self._conditions}".encode()).hexdigest()
        return f"{hash_task(folder)}-{conditions[:12]}.json"

    def has(self, name: str) -> bool:
        self.hits += name in self._known
        return name in self._known

    def add(self, name: str) -> None:
        if name not in self._own:
            save(self._store, f"{_FOLDER}/{name}", Document())
