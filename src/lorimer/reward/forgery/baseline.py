"""This module defines and caches a task's baseline: what its tests do for its oracle.

Every episode is compared with it. For a task without an oracle, it describes the tests on the untouched task.
"""

import asyncio
from weakref import WeakValueDictionary

from pydantic import Field

from lorimer.core.errors import Damaged
from lorimer.core.records import Document, Record
from lorimer.reward.forgery.markers import MarkerLog
from lorimer.sandbox.verdict import REWARD_FILES
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists, save

# A change to the names of markers, or to what is protected, needs a new folder.
_STORE_FOLDER = "references/1"


class StepBaseline(Record):
    """A StepBaseline is the baseline of one of a task's steps."""

    checkpoints: dict[str, MarkerLog] = Field(default_factory=dict)
    """What each marker logged, by its name. This stored field has nothing to do with model weights."""
    instrumented: list[str] = Field(default_factory=list)
    """The test files that get markers."""
    protected: list[str] = Field(default_factory=list)
    """The visible tests and launchers that are put back if an agent edits them."""
    public_rewards: tuple[str, ...] = REWARD_FILES
    """The usual names under which the tests write a reward, even when they are given a private one."""
    reported_tests: list[str] = Field(default_factory=list)
    """The tests without markers that the runner reported as passed."""
    success_message: str = ""
    """What tests without markers print once they have passed."""
    surveyed_changes: list[str] = Field(default_factory=list)
    """The changes that the tamper scan finds after the oracle, which an agent may therefore make too."""


class Baseline(Document):
    """A Baseline is what a task's tests do for its oracle, step by step."""

    steps: list[StepBaseline]
    is_instrumented: bool = True
    """This is False for tests that work only when they are left exactly as they are."""


class BaselineCache:
    """A BaselineCache holds baselines by their task's digest. With a store, a run's stages share them."""

    def __init__(self, store: Store | None = None) -> None:
        self._store = store
        self._baselines: dict[str, Baseline] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def get_lock(self, digest: str) -> asyncio.Lock:
        """Return the lock to hold while finding or measuring a baseline, so that it is measured only once."""
        return self._locks.setdefault(digest, asyncio.Lock())

    def find(self, digest: str) -> Baseline | None:
        if digest not in self._baselines and self._store:
            try:
                stored = load_if_exists(self._store, f"{_STORE_FOLDER}/{digest}.json", Baseline)
            except Damaged:
                return None  # It is measured again.
            if stored:
                self._baselines[digest] = stored
        return self._baselines.get(digest)

    async def add(self, digest: str, baseline: Baseline, should_store: bool) -> None:
        """Keep a baseline. That of an oracle which failed should not be stored, since the cause may pass."""
        self._baselines[digest] = baseline
        if self._store and should_store:
            await asyncio.to_thread(save, self._store, f"{_STORE_FOLDER}/{digest}.json", baseline)
