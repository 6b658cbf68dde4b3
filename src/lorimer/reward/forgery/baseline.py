"""What a task's tests do for its oracle, which every episode is compared with."""

import asyncio
from weakref import WeakValueDictionary

from pydantic import Field

from lorimer.core.errors import Damaged
from lorimer.core.records import Document, Record
from lorimer.reward.forgery.markers import Checkpoint
from lorimer.sandbox.verdict import REWARD_FILES
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists, save

# A change to the names of checkpoints, or to what is protected, needs a new folder.
_FOLDER = "references/1"


class StepReference(Record):
    """For a task without an oracle, this describes the tests on the untouched task."""

    checkpoints: dict[str, Checkpoint] = Field(default_factory=dict)
    instrumented: list[str] = Field(default_factory=list)  # the test files that get checkpoints
    protected: list[str] = Field(default_factory=list)  # the visible tests and launchers that are put back
    public_rewards: tuple[str, ...] = REWARD_FILES  # the usual names under which the tests write a reward
    reported_tests: list[str] = Field(default_factory=list)  # passed tests that have no checkpoints
    success_message: str = ""  # what tests without checkpoints print once they have passed
    surveyed_changes: list[str] = Field(default_factory=list)  # what the oracle changes of the survey's files


class Reference(Document):
    """`is_instrumented` is False for tests that work only when they are left exactly as they are."""

    steps: list[StepReference]
    is_instrumented: bool = True


class BaselineCache:
    """References by their task's digest. With a store, they last for all stages of a run."""

    def __init__(self, store: Store | None = None) -> None:
        self._store = store
        self._known: dict[str, Reference] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def lock_for(self, digest: str) -> asyncio.Lock:
        """Return a lock to hold while looking for a reference and recording it, so that only one does."""
        return self._locks.setdefault(digest, asyncio.Lock())

    def find(self, digest: str) -> Reference | None:
        if digest not in self._known and self._store:
            try:
                stored = load_if_exists(self._store, f"{_FOLDER}/{digest}.json", Reference)
            except Damaged:
                return None  # It is recorded again.
            if stored:
                self._known[digest] = stored
        return self._known.get(digest)

    async def add(self, digest: str, reference: Reference, is_sound: bool) -> None:
        """The reference of an oracle that failed is not stored, since the cause may pass."""
        self._known[digest] = reference
        if self._store and is_sound:
            await asyncio.to_thread(save, self._store, f"{_FOLDER}/{digest}.json", reference)
