"""Moving a series' `latest` and `champion`. A command moves MLflow's aliases too, or else nothing."""

from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.runs import outputs
from lorimer.runs.run import Run, configured_tracking_uri
from lorimer.runs.series.earlier import began_from_latest
from lorimer.runs.series.judgement import Judgement
from lorimer.runs.series.state import Event, EventKind, Series, SeriesState, get_run_name
from lorimer.runs.series.webhook import notify
from lorimer.store.locations import open_store


def record_outcome(run: Run, series: Series, progress: Progress) -> None:
    """Once a run has published. A second time does nothing."""
    name = get_run_name(run.store)
    with series.edit_state() as state:
        if any(event.run == name and event.kind not in ("failed", "skipped") for event in state.history):
            return
        event = state.add_event(name, *_apply(run, series, state))
        state.active = None if state.active and state.active.run == name else state.active
        if run.file.goal == "train" and configured_tracking_uri(run.config):
            state.registered_as = run.config.model_name
    _tell(run, series, event, progress)


def approve(series: Series, wanted: str | None, progress: Progress) -> Event:
    with series.edit_state() as state:
        if (name := state.pending) is None:
            raise InputError(f"no model of {series.name} is waiting for approval")
        if wanted not in (None, name):
            raise InputError(f"the run that is waiting for approval is {name}, not {wanted}")
        run = _with_model(series, name)
        state.promote(name)
        event = state.add_event(name, "promoted", "it was approved")
        move_aliases(run, series, state)
    _tell(run, series, event, progress)
    return event


def roll_back(series: Series, progress: Progress) -> Event:
    """Training goes back too, or the next run would start from the model that was taken down."""
    with series.edit_state() as state:
        if (name := state.champion) is None:
            raise InputError(f"{series.name} has promoted no model, so there is nothing to roll back")
        run = Run(open_store(series.locate(name)))
        if restored := state.former.pop():
            _with_model(series, restored)
        state.champion, state.latest, state.pending = restored, restored, None
        event = state.add_event(
            name, "rolled-back", f"the champion is {restored or 'the model that the series began with'} again"
        )
        move_aliases(run, series, state)
    _tell(run, series, event, progress)
    return event


def _apply(run: Run, series: Series, state: SeriesState) -> tuple[EventKind, str]:
    name = get_run_name(run.store)
    if not began_from_latest(run.file, series, state):
        return "set-aside", "the series has moved on, or been rolled back, since it began"
    if run.graph.judge is None:
        state.latest = name
        return "kept", "the next run goes on from its tasks"
    judgement = run.load(run.graph.judge / outputs.JUDGEMENT, Judgement)
    if judgement.ruling == "go-back":
        state.latest = state.champion
    if judgement.ruling in ("set-aside", "go-back"):
        return "set-aside", judgement.reason
    state.latest = name
    if judgement.ruling == "keep":
        return "kept", judgement.reason
    if judgement.champion != state.champion:
        return "kept", "the champion changed after the two were compared"
    if run.config.promotion.approval:
        state.pending = name
        return (
            "awaiting-approval",
            f"{judgement.reason}; `lorimer series approve {series.locate(series.name)}` promotes it",
        )
    state.promote(name)
    return "promoted", judgement.reason


def _with_model(series: Series, name: str) -> Run:
    run = Run(open_store(series.locate(name)))
    if not run.has_model:
        raise InputError(f"the model of {name} has been removed")
    return run


def move_aliases(run: Run, series: Series, state: SeriesState) -> None:
    if state.registered_as is None:
        return
    if not (uri := configured_tracking_uri(run.config)):
        raise InputError(f"{series.name} has aliases in MLflow, which must move too; set MLFLOW_TRACKING_URI")
    from lorimer.runs.series.aliases import set_aliases

    # MLflow keeps the word `latest` for itself.
    aliases = {"champion": state.champion, "pending": state.pending, "latest-kept": state.latest}
    set_aliases(
        uri, state.registered_as, {alias: name and series.locate(name) for alias, name in aliases.items()}
    )


def _tell(run: Run, series: Series, event: Event, progress: Progress) -> None:
    progress.say(f"{event.run} is {event.kind.replace('-', ' ')}: {event.text}")
    notify(run.config, event.kind, series.locate(event.run), event.text, progress)
