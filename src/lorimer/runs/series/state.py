"""This module stores a series' state, in the folder NAME.series beside its runs.

The state refers to each run by the name of the run's folder.
"""

import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import Literal

import tenacity
from pydantic import ConfigDict, Field

from lorimer.core.errors import Busy
from lorimer.core.records import Document, Record
from lorimer.runs.run import Run
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists, save
from lorimer.store.locations import make_absolute, open_store

SUFFIX = ".series"
STATE_FILE = "state.json"
EventKind = Literal["promoted", "awaiting-approval", "kept", "set-aside", "skipped", "failed", "rolled-back"]
_LOCK_ATTEMPTS = 30


class Event(Record):
    """An Event is one line of a series' history."""

    time: datetime
    run: str
    kind: EventKind
    text: str


class ActiveRun(Record):
    """An ActiveRun is the run in progress. `workflow` is the namespace, name and uid of its Workflow."""

    run: str
    workflow: tuple[str, str, str] | None = None


class Origin(Record):
    """The Origin is the model that a series began with. It is the champion until a run is promoted."""

    model: str
    revision: str | None = None


class SeriesState(Document):
    """A SeriesState holds all that a series remembers. In place of a run's name, None means the origin."""

    model_config = ConfigDict(frozen=False)

    origin: Origin | None = None
    runs: list[str] = Field(default_factory=list)
    active: ActiveRun | None = None
    latest: str | None = None  # the next run continues from this one
    champion: str | None = None  # its model is the one to deploy
    pending: str | None = None  # its model is waiting for approval
    former: list[str | None] = Field(default_factory=list)  # the earlier champions, oldest first
    registered_as: str | None = None  # the model's name in MLflow's registry
    history: list[Event] = Field(default_factory=list)

    def add_event(self, run: str, kind: EventKind, text: str) -> Event:
        event = Event(time=datetime.now(UTC).replace(microsecond=0), run=run, kind=kind, text=text)
        self.history.append(event)
        return event

    def promote(self, run: str) -> None:
        self.former.append(self.champion)
        self.champion = run
        self.pending = None


class Series:
    """A Series gives access to the state and the runs of one series, which are all in `parent`."""

    def __init__(self, parent: str, name: str) -> None:
        self.name = name
        self._parent = make_absolute(parent)
        self.store = open_store(self.locate(name + SUFFIX))

    @classmethod
    def beside(cls, run: Store, name: str) -> "Series":
        """Return the series of that name in the folder that holds a run."""
        return cls(posixpath.dirname(make_absolute(run.locate())), name)

    def locate(self, run: str) -> str:
        return posixpath.join(self._parent, run)

    def load_state(self) -> SeriesState:
        return load_if_exists(self.store, STATE_FILE, SeriesState) or SeriesState()

    @contextmanager
    def edit_state(self) -> Iterator[SeriesState]:
        """Lock and yield the state, and save it if the block ends without an error."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Busy),
            wait=tenacity.wait_random(0.5, 3),
            stop=tenacity.stop_after_attempt(_LOCK_ATTEMPTS),
            reraise=True,
        )
        with ExitStack() as stack:
            retrying(lambda: stack.enter_context(self.store.lock("state")))
            state = self.load_state()
            yield state
            save(self.store, STATE_FILE, state)


def get_run_name(store: Store) -> str:
    return posixpath.basename(make_absolute(store.locate()))


def find_series(run: Run) -> Series | None:
    """Return the series that a run belongs to, if any."""
    return Series.beside(run.store, run.config.series) if run.config.series else None
