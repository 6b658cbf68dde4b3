"""This module finds the run that a new run continues from."""

from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.runs.outputs import EarlierRun, RunFile
from lorimer.runs.run import Run
from lorimer.runs.series.state import Series, SeriesState, get_run_name
from lorimer.store.base import Store
from lorimer.store.locations import make_absolute, open_store


def find_earlier_run(config: Config, store: Store) -> tuple[EarlierRun | None, int]:
    """Return the run to continue from, if there is one, and the number of runs before the new one.

    That run is the series' latest. `continue_from` applies outside a series, and to a series' first run.
    """
    location = config.continue_from
    runs_before = None
    if config.series:
        series = Series.beside(store, config.series)
        state = series.load_state()
        own_name = get_run_name(store)
        runs_before = len(state.runs) - (own_name in state.runs)
        if state.latest and state.latest != own_name:
            location = series.locate(state.latest)
    if location is None:
        return None, runs_before or 0

    run = Run(open_store(location))
    if run.file.goal == "evaluate" or not run.ledger.is_done(run.graph.publish):
        raise InputError(f"{location} is not a finished run of training or synthesis")
    if run.config.model != config.model:
        raise InputError(f"{location} began with the model {run.config.model}, not {config.model}")
    if run.file.goal == "train" and not run.has_model:
        raise InputError(f"the model of {location} has been removed")

    if runs_before is None:
        runs_before = run.generation + 1
    return EarlierRun(location=make_absolute(location), model=run.last_model), runs_before


def began_from_latest(file: RunFile, series: Series, state: SeriesState) -> bool:
    """Tell whether a run continued from the run that is the series' latest now."""
    actual = file.earlier.location if file.earlier else None
    if state.latest:
        return actual == series.locate(state.latest)

    continue_from = file.config.continue_from
    if continue_from:
        return actual == make_absolute(continue_from)
    return actual is None
