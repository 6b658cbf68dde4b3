"""Which run a new one goes on from."""

from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.runs.outputs import Earlier, RunFile
from lorimer.runs.run import Run
from lorimer.runs.series.state import Series, SeriesState, get_run_name
from lorimer.store.base import Store
from lorimer.store.locations import make_absolute, open_store


def find_earlier_run(config: Config, store: Store) -> tuple[Earlier | None, int]:
    """With the number of runs before this one. `continue_from` says where a series begins."""
    location, before = config.continue_from, None
    if config.series:
        state, name = (series := Series.beside(store, config.series)).load_state(), get_run_name(store)
        before = len(state.runs) - (name in state.runs)
        location = series.locate(state.latest) if state.latest and state.latest != name else location
    if location is None:
        return None, before or 0
    run = Run(open_store(location))
    if run.file.goal == "evaluate" or not run.ledger.is_done(run.graph.publish):
        raise InputError(f"{location} is not a finished run of training or synthesis")
    if run.config.model != config.model:
        raise InputError(f"{location} began with the model {run.config.model}, not {config.model}")
    if run.file.goal == "train" and not run.has_model:
        raise InputError(f"the model of {location} has been removed")
    earlier = Earlier(location=make_absolute(location), model=run.last_model)
    return earlier, run.generation + 1 if before is None else before


def began_from_latest(file: RunFile, series: Series, state: SeriesState) -> bool:
    beginning = file.config.continue_from and make_absolute(file.config.continue_from)
    return (file.earlier and file.earlier.location) == (
        series.locate(state.latest) if state.latest else beginning
    )
