"""What a series remembers, in a folder beside its runs. Runs go by their names there."""

import posixpath
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import Literal

from pydantic import ConfigDict, Field

from lorimer.core.errors import Busy
from lorimer.core.records import Document, Record
from lorimer.runs.run import Run
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists, save
from lorimer.store.locations import make_absolute, open_store

SUFFIX, STATE_FILE = ".series", "state.json"
EventKind = Literal["promoted", "awaiting-approval", "kept", "set-aside", "skipped", "failed", "rolled-back"]
_LOCK_TRIES = 30


class Event(Record):
    time: datetime
    run: str
    kind: EventKind
    text: str


class ActiveRun(Record):
    """`workflow` is the engine's object for it, as namespace, name and uid."""

    run: str
    workflow: tuple[str, str, str] | None = None


class Origin(Record):
    """The model that the series began with, which is its champion until another is."""

    model: str
    revision: str | None = None


class SeriesState(Document):
    """`former` are the champions before this one, with None for the origin."""

    model_config = ConfigDict(frozen=False)

    origin: Origin | None = None
    runs: list[str] = Field(default_factory=list)
    active: ActiveRun | None = None
    latest: str | None = None
    champion: str | None = None
    pending: str | None = None
    former: list[str | None] = Field(default_factory=list)
    registered_as: str | None = None  # in MLflow
    history: list[Event] = Field(default_factory=list)

    def add_event(self, run: str, kind: EventKind, text: str) -> Event:
        self.history.append(
            event := Event(time=datetime.now(UTC).replace(microsecond=0), run=run, kind=kind, text=text)
        )
        return event

    def promote(self, run: str) -> None:
        self.former.append(self.champion)
        self.champion, self.pending = run, None


class Series:
    def __init__(self, parent: str, name: str) -> None:
        self.name, self._parent = name, make_absolute(parent)
        self.store = open_store(self.locate(name + SUFFIX))

    @classmethod
    def beside(cls, run: Store, name: str) -> "Series":
        return cls(posixpath.dirname(make_absolute(run.locate())), name)

    def locate(self, run: str) -> str:
        return posixpath.join(self._parent, run)

    def load_state(self) -> SeriesState:
        return load_if_exists(self.store, STATE_FILE, SeriesState) or SeriesState()

    @contextmanager
    def edit_state(self) -> Iterator[SeriesState]:
        """The state is saved if the block ends without an error."""
        with ExitStack() as stack:
            for left in reversed(range(_LOCK_TRIES)):
                try:
                    stack.enter_context(self.store.lock("state"))
                    break
                except Busy:
                    if not left:
                        raise
                    time.sleep(random.uniform(0.5, 3))
            yield (state := self.load_state())
            save(self.store, STATE_FILE, state)


def get_run_name(store: Store) -> str:
    return posixpath.basename(make_absolute(store.locate()))


def find_series(run: Run) -> Series | None:
    return Series.beside(run.store, run.config.series) if run.config.series else None
