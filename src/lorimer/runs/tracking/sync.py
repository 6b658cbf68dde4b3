"""Bringing MLflow up to date with a run, and with the others of its series that it has missed."""

from lorimer.core.progress import Progress
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.runs.series.promotion import move_aliases
from lorimer.runs.series.state import find_series
from lorimer.runs.tracking.background_sync import KeepingUp
from lorimer.store.locations import open_store


def sync(run: Run, progress: Progress, only_if_behind: bool = False) -> None:
    """A run that has been tracked to its end is checked too, since MLflow may have lost its database."""
    series = find_series(run)
    stores = [open_store(series.locate(name)) for name in series.load_state().runs] if series else []
    earlier = [Run(one) for one in stores if one.exists(outputs.UNTRACKED) and one.locate() != run.location]
    is_over = run.ledger.is_done(run.graph.publish)
    behind = [*earlier, *([run] if run.store.exists(outputs.UNTRACKED) or not is_over else [])]
    for one in behind:
        KeepingUp(one, progress).catch_up()
    if run not in behind and not only_if_behind:
        KeepingUp(run, progress).catch_up()
    if series and behind:
        with series.edit_state() as state:
            move_aliases(run, series, state)
    for one in behind:
        one.store.remove(outputs.UNTRACKED)
