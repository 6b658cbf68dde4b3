"""This module keeps MLflow up to date with a run's store, without letting it hold up the run."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from lorimer.core.errors import Damaged, InfrastructureError, LorimerError
from lorimer.core.progress import Progress
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.runs.series.promotion import move_aliases
from lorimer.runs.series.state import find_series
from lorimer.store.locations import open_store

if TYPE_CHECKING:
    from lorimer.runs.tracking.run_log import RunLog

_FIRST_BACKOFF_SECONDS = 15.0
_MAX_BACKOFF_SECONDS = 900.0
# After a sync that takes longer than this, syncs are spaced out to take only that share of the run's time.
_SLOW_SECONDS = 15.0
_MAX_SHARE_OF_TIME = 0.05


class MlflowSync:
    """An MlflowSync sends MLflow whatever it lacks of a run. While MLflow fails, it asks less and less often.

    `render_report` is passed in, because the report is a layer above this package.
    """

    def __init__(self, run: Run, progress: Progress, render_report: Callable[[Run], str]) -> None:
        self._run = run
        self._progress = progress
        self._render_report = render_report
        self._log: RunLog | None = None
        self._backoff_seconds = 0.0
        self._next_attempt = 0.0

    def check(self) -> None:
        """Sync, and raise if MLflow refuses, which is a mistake in the settings. An outage only warns."""
        try:
            self.sync()
        except InfrastructureError as error:
            self._back_off(error)

    def try_sync(self) -> None:
        """Sync, unless MLflow has lately been down or slow. A failure of MLflow only warns."""
        started = time.monotonic()
        if started < self._next_attempt:
            return
        try:
            self.sync()
        except Damaged:
            raise
        except LorimerError as error:
            self._back_off(error)
            return

        seconds = time.monotonic() - started
        if seconds > _SLOW_SECONDS:
            self._next_attempt = started + seconds / _MAX_SHARE_OF_TIME

    def sync(self) -> None:
        """Bring MLflow up to date now, and raise if that fails."""
        uri = self._run.tracking_uri
        if uri is None:
            return
        from lorimer.runs.tracking.run_log import RunLog  # importing MLflow takes seconds

        self._log = self._log or RunLog(self._run, uri, self._render_report)
        self._log.update()
        if self._backoff_seconds:
            self._progress.say("MLflow has caught up")
        self._backoff_seconds = 0.0
        self._next_attempt = 0.0

    def _back_off(self, error: LorimerError) -> None:
        if self._backoff_seconds:
            self._backoff_seconds = min(2 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)
        else:
            self._progress.warn(f"{error}; the run goes on, and its records will catch up")
            self._backoff_seconds = _FIRST_BACKOFF_SECONDS
        self._next_attempt = time.monotonic() + self._backoff_seconds
        self._log = None  # what it remembers of MLflow may no longer be true


def sync_run(
    run: Run, progress: Progress, render_report: Callable[[Run], str], only_if_behind: bool = False
) -> None:
    """Bring MLflow up to date with a run, and with any others of its series that MLflow has missed.

    Without `only_if_behind`, a run that was tracked to its end is synced too, since MLflow may have lost its
    database.
    """
    series = find_series(run)
    behind = []
    if series:
        for name in series.load_state().runs:
            store = open_store(series.locate(name))
            if store.exists(outputs.UNTRACKED) and store.locate() != run.location:
                behind.append(Run(store))
    if run.store.exists(outputs.UNTRACKED) or not run.ledger.is_done(run.graph.publish):
        behind.append(run)

    for late_run in behind:
        MlflowSync(late_run, progress, render_report).sync()
    if run not in behind and not only_if_behind:
        MlflowSync(run, progress, render_report).sync()

    if series and behind:
        with series.edit_state() as state:
            move_aliases(run, series, state)
    for late_run in behind:
        late_run.store.remove(outputs.UNTRACKED)
