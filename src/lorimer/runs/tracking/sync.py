"""Keeping MLflow up with the store, without letting it hold up the run."""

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
    from lorimer.runs.tracking.run_log import Tracker

_FIRST_PAUSE, _LONGEST_PAUSE = 15.0, 900.0
_SLOW_SECONDS, _SHARE_OF_TIME = 15.0, 0.05


class MlflowSync:
    def __init__(self, run: Run, progress: Progress, render_report: Callable[[Run], str]) -> None:
        self._render_report = render_report
        self._run, self._progress = run, progress
        self._tracker: Tracker | None = None
        self._pause = self._next_try = 0.0

    def check(self) -> None:
        """A server that refuses us is a mistake in the settings. One that is down is not."""
        try:
            self.catch_up()
        except InfrastructureError as error:
            self._fall_behind(error)

    def try_sync(self, is_last_chance: bool = False) -> bool:
        if (started := time.monotonic()) < self._next_try and not is_last_chance:
            return False
        try:
            self.catch_up()
        except Damaged:
            raise
        except LorimerError as error:
            self._fall_behind(error)
            return False
        if (seconds := time.monotonic() - started) > _SLOW_SECONDS:
            self._next_try = started + seconds / _SHARE_OF_TIME
        return True

    def catch_up(self) -> None:
        if (uri := self._run.tracking_uri) is None:
            return
        from lorimer.runs.tracking.run_log import Tracker

        self._tracker = self._tracker or Tracker(self._run, uri, self._render_report)
        self._tracker.catch_up()
        if self._pause:
            self._progress.say("MLflow has caught up")
        self._pause = self._next_try = 0.0

    def _fall_behind(self, error: LorimerError) -> None:
        if not self._pause:
            self._progress.warn(f"{error}; the run goes on, and its records will catch up")
        self._tracker, self._pause = None, min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE)
        self._next_try = time.monotonic() + self._pause


def sync_run(
    run: Run, progress: Progress, render_report: Callable[[Run], str], only_if_behind: bool = False
) -> None:
    """A run that has been tracked to its end is checked too, since MLflow may have lost its database."""
    series = find_series(run)
    stores = [open_store(series.locate(name)) for name in series.load_state().runs] if series else []
    earlier = [Run(one) for one in stores if one.exists(outputs.UNTRACKED) and one.locate() != run.location]
    is_over = run.ledger.is_done(run.graph.publish)
    behind = [*earlier, *([run] if run.store.exists(outputs.UNTRACKED) or not is_over else [])]
    for one in behind:
        MlflowSync(one, progress, render_report).catch_up()
    if run not in behind and not only_if_behind:
        MlflowSync(run, progress, render_report).catch_up()
    if series and behind:
        with series.edit_state() as state:
            move_aliases(run, series, state)
    for one in behind:
        one.store.remove(outputs.UNTRACKED)
