"""This module finds the run that a new run continues from."""

from pathlib import Path

from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.runs.continuation.starting_point import choose_starting_point, refuse_running_run
from lorimer.runs.names import Goal
from lorimer.runs.outputs import EarlierRun, RunFile
from lorimer.runs.run import Run
from lorimer.runs.series.state import Series, SeriesState, get_run_name
from lorimer.store.base import Store
from lorimer.store.locations import make_absolute, open_store


def find_earlier_run(config: Config, store: Store, goal: Goal) -> tuple[EarlierRun | None, int]:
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
            _refuse_stopped_run_of_series(config, series, state, state.latest)
            location = series.locate(state.latest)
    if location is None:
        return None, runs_before or 0

    run = Run(open_store(location))
    if runs_before is None:
        runs_before = run.generation + 1
    is_finished = run.ledger.is_done(run.graph.publish)
    both_train = goal == "train" and run.file.goal == "train"
    # A run that takes over a checkpoint needs the config's model, but a finished run's model stands alone.
    is_model_gone = config.model == run.config.model and _is_missing_folder(config.model)
    if both_train and not (is_finished and (config.series or is_model_gone)):
        return _take_over(run, config, store, runs_before)

    if run.file.goal == "evaluate" or not is_finished:
        raise InputError(
            f"{location} is not a finished run of training or synthesis, "
            "and only training can continue from an unfinished run of training"
        )
    if run.config.model != config.model:
        raise InputError(f"{location} began with the model {run.config.model}, not {config.model}")
    if run.file.goal == "train" and not run.has_model:
        raise InputError(f"the model of {location} has been removed")
    return EarlierRun(location=make_absolute(location), model=run.last_model), runs_before


def _take_over(run: Run, config: Config, store: Store, runs_before: int) -> tuple[EarlierRun | None, int]:
    """Return that run with its newest checkpoint. If it has nothing to give, return what it began from."""
    refuse_running_run(run)
    if run.ledger.is_done(run.graph.inherited or run.graph.tasks):
        return choose_starting_point(run, config), runs_before
    if config.series:
        raise InputError(f"{run.location} stopped before it had its tasks, so a series cannot begin with it")
    location = run.file.earlier.location if run.file.earlier else None
    return find_earlier_run(config.model_copy(update={"continue_from": location}), store, "train")


def _is_missing_folder(model: str) -> bool:
    return Path(model).is_absolute() and not Path(model).exists()


def _refuse_stopped_run_of_series(config: Config, series: Series, state: SeriesState, latest: str) -> None:
    """Refuse to ignore a `continue_from` that names a run of the series which stopped after its latest."""
    if latest not in state.runs:
        return
    since_latest = [series.locate(name) for name in state.runs[state.runs.index(latest) + 1 :]]
    if config.continue_from not in since_latest:
        return
    named = Run(open_store(config.continue_from))
    if not named.ledger.is_done(named.graph.publish):
        raise InputError(
            f"a series goes on from its latest finished run, which is {latest}; "
            f"to continue from {config.continue_from}, leave out `series` or name a new one"
        )


def began_from_latest(file: RunFile, series: Series, state: SeriesState) -> bool:
    """Tell whether a run continued from the run that is the series' latest now."""
    actual = file.earlier.location if file.earlier else None
    if state.latest:
        return actual == series.locate(state.latest)

    continue_from = file.config.continue_from
    if continue_from:
        return actual == make_absolute(continue_from)
    return actual is None
