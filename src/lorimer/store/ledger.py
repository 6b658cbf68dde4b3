"""The one rule behind resume and retries.

A step writes its outputs under its key, then a manifest last. It is done when that manifest exists
and the hashes of its inputs, recorded there, still match.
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
JOURNAL = ".episodes"
GROUPS = ".groups"


@dataclass(frozen=True, eq=False, repr=False)
class WorkUnit:
    key: str
    inputs: tuple["WorkUnit", ...] = ()

    def __truediv__(self, name: str) -> str:
        return f"{self.key}/{name}"


class Manifest(Document):
    inputs: dict[str, str]
    digest: str = ""  # of the inputs and of the step's own documents
    seconds: float = 0.0  # of a step that was done in one go


class Ledger:
    def __init__(self, store: Store, clear_step: Callable[[str], None] | None = None) -> None:
        """`clear_step` removes the outputs under a step's key. Without it, all that is there is removed."""
        self._store = store
        self._clear_step = clear_step or store.remove

    def is_done(self, step: WorkUnit) -> bool:
        return self._matches(step, MANIFEST)

    def has_begun(self, step: WorkUnit) -> bool:
        return self._matches(step, STARTED)

    def digest(self, step: WorkUnit) -> str | None:
        """Return the digest of a step that is done."""
        manifest = load_if_exists(self._store, step / MANIFEST, Manifest)
        return manifest.digest if manifest and manifest.inputs == self._inputs(step) else None

    def seconds(self, step: WorkUnit) -> float:
        manifest = load_if_exists(self._store, step / MANIFEST, Manifest)
        return manifest.seconds if manifest else 0.0

    def run_once(self, step: WorkUnit, work: Callable[[], None]) -> None:
        if not self.is_done(step):
            self.begin(step)
            started = time.monotonic()
            work()
            self.finish(step, time.monotonic() - started)

    def check_inputs(self, step: WorkUnit) -> None:
        for earlier in step.inputs:
            if not self.is_done(earlier):
                raise UpstreamStageError(f"{step.key} cannot start, because {earlier.key} has not finished")

    def begin(self, step: WorkUnit) -> None:
        """Keep what an interrupted attempt wrote, unless it was made from other inputs."""
        self.check_inputs(step)
        if not self.has_begun(step):
            self._clear_step(step.key)
            save(self._store, step / STARTED, Manifest(inputs=self._inputs(step)))
        self._store.remove(step / MANIFEST)

    def finish(self, step: WorkUnit, seconds: float = 0.0) -> None:
        digest = hashlib.sha256()
        for name in self._store.names(step.key):
            if name.endswith(".json") and name != MANIFEST:
                digest.update(self._store.read(step / name))
        manifest = Manifest(inputs=self._inputs(step), digest=digest.hexdigest(), seconds=seconds)
        save(self._store, step / MANIFEST, manifest)
        self._store.remove(step / JOURNAL)

    def restore(self, step: WorkUnit, name: str) -> None:
        """That one of its two files was there at all shows how far it had come."""
        if name == MANIFEST:
            self.finish(step)
        else:
            save(self._store, step / STARTED, Manifest(inputs=self._inputs(step)))

    def _matches(self, step: WorkUnit, name: str) -> bool:
        manifest = load_if_exists(self._store, step / name, Manifest)
        return manifest is not None and manifest.inputs == self._inputs(step)

    def _inputs(self, step: WorkUnit) -> dict[str, str]:
        manifests = {
            earlier.key: load_if_exists(self._store, earlier / MANIFEST, Manifest) for earlier in step.inputs
        }
        return {key: manifest.digest for key, manifest in manifests.items() if manifest}
