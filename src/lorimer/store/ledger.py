"""This module records which work is done. Resuming and retrying both rest on it.

A unit of work writes its outputs under its key, and a manifest last. The unit is done when that manifest
exists, and the digests of its inputs that are recorded there still match.
"""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from lorimer.core.errors import UpstreamStageError
from lorimer.core.records import Document
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists, save

MANIFEST = "manifest.json"
STARTED = "started.json"
# These folders hold finished episodes and groups until their batch is stored.
JOURNAL = ".episodes"
GROUPS = ".groups"
# This folder of a journal says why episodes were dropped. A resumed stage runs them again.
DROPPED = ".dropped"


@dataclass(frozen=True, eq=False, repr=False)
class WorkUnit:
    """A WorkUnit is a node of a run's graph, such as one round's training. It owns the folder `key`."""

    key: str
    inputs: tuple["WorkUnit", ...] = ()

    def __truediv__(self, name: str) -> str:
        """Return the key of a file in this unit's folder."""
        return f"{self.key}/{name}"


class Manifest(Document):
    """A Manifest records the digest of each input that a unit's outputs were made from."""

    inputs: dict[str, str]
    digest: str = ""  # covers the inputs and the unit's own JSON files
    seconds: float = 0.0  # recorded only for work that `run_once` did


class Ledger:
    """A Ledger reads and writes the manifests in one store.

    `clear_outputs` removes the stale outputs under a unit's key. By default, everything there is removed.
    """

    def __init__(self, store: Store, clear_outputs: Callable[[str], None] | None = None) -> None:
        self._store = store
        self._clear_outputs = clear_outputs or store.remove

    def is_done(self, unit: WorkUnit) -> bool:
        return self._matches(unit, MANIFEST)

    def has_begun(self, unit: WorkUnit) -> bool:
        return self._matches(unit, STARTED)

    def digest(self, unit: WorkUnit) -> str | None:
        """Return the digest of a unit that is done."""
        manifest = load_if_exists(self._store, unit / MANIFEST, Manifest)
        return manifest.digest if manifest and manifest.inputs == self._read_input_digests(unit) else None

    def seconds(self, unit: WorkUnit) -> float:
        manifest = load_if_exists(self._store, unit / MANIFEST, Manifest)
        return manifest.seconds if manifest else 0.0

    def run_once(self, unit: WorkUnit, work: Callable[[], None]) -> None:
        """Do the unit's work, unless it is already done."""
        if not self.is_done(unit):
            self.begin(unit)
            started = time.monotonic()
            work()
            self.finish(unit, time.monotonic() - started)

    def check_inputs(self, unit: WorkUnit) -> None:
        """Raise unless all of the unit's inputs are done."""
        for earlier in unit.inputs:
            if not self.is_done(earlier):
                raise UpstreamStageError(f"{unit.key} cannot start, because {earlier.key} has not finished")

    def begin(self, unit: WorkUnit) -> None:
        """Mark a unit as started. What an interrupted attempt wrote is kept, unless its inputs differed."""
        self.check_inputs(unit)
        if not self.has_begun(unit):
            self._clear_outputs(unit.key)
            save(self._store, unit / STARTED, Manifest(inputs=self._read_input_digests(unit)))
        self._store.remove(unit / MANIFEST)

    def finish(self, unit: WorkUnit, seconds: float = 0.0) -> None:
        """Mark a unit as done, by writing its manifest."""
        digest = hashlib.sha256()
        for name in self._store.names(unit.key):
            if name.endswith(".json") and name != MANIFEST:
                digest.update(self._store.read(unit / name))
        manifest = Manifest(inputs=self._read_input_digests(unit), digest=digest.hexdigest(), seconds=seconds)
        save(self._store, unit / MANIFEST, manifest)
        self._store.remove(unit / JOURNAL)

    def restore(self, unit: WorkUnit, name: str) -> None:
        """Write a damaged MANIFEST or STARTED file again. That it existed shows how far the unit had got."""
        if name == MANIFEST:
            self.finish(unit)
        else:
            save(self._store, unit / STARTED, Manifest(inputs=self._read_input_digests(unit)))

    def _matches(self, unit: WorkUnit, name: str) -> bool:
        manifest = load_if_exists(self._store, unit / name, Manifest)
        return manifest is not None and manifest.inputs == self._read_input_digests(unit)

    def _read_input_digests(self, unit: WorkUnit) -> dict[str, str]:
        manifests = {
            earlier.key: load_if_exists(self._store, earlier / MANIFEST, Manifest) for earlier in unit.inputs
        }
        return {key: manifest.digest for key, manifest in manifests.items() if manifest}
