"""This module changes which runs are a series' `latest` and its `champion`.

`approve` and `roll_back` also move MLflow's aliases. If those cannot be moved, they change nothing.
"""

from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.runs import outputs
from lorimer.runs.continuation.starting_point import open_earlier_run
from lorimer.runs.run import Run, configured_tracking_uri
from lorimer.runs.series.earlier import began_from_latest
from lorimer.runs.series.judgement import Judgement
from lorimer.runs.series.state import Event, EventKind, Series, SeriesState, get_run_name
from lorimer.runs.series.webhook import notify
from lorimer.store.locations import open_store


def record_outcome(run: Run, series: Series, progress: Progress) -> None:
    """Apply a published run's judgement to its series. A second call does nothing."""
    name = get_run_name(run.store)
    with series.edit_state() as state:
        if any(event.run == name and event.kind not in ("failed", "skipped") for event in state.history):
            return

        kind, text = _apply_judgement(run, series, state)
        event = state.add_event(name, kind, text + _note_new_reward(run))
        if state.active and state.active.run == name:
            state.active = None
        if run.file.goal == "train" and configured_tracking_uri(run.config):
            state.registered_as = run.config.model_name
    _announce(run, series, event, progress)


def approve(series: Series, expected_run: str | None, progress: Progress) -> Event:
    """Promote the model that is waiting for approval. If `expected_run` is given, it must be that run's."""
    with series.edit_state() as state:
        name = state.pending
        if name is None:
            raise InputError(f"no model of {series.name} is waiting for approval")
        if expected_run not in (None, name):
            raise InputError(f"the run that is waiting for approval is {name}, not {expected_run}")

        run = _open_run_with_model(series, name)
        state.promote(name)
        event = state.add_event(name, "promoted", "it was approved")
        move_aliases(run, series, state)
    _announce(run, series, event, progress)
    return event


def roll_back(series: Series, progress: Progress) -> Event:
    """Make the previous champion the champion again.

    It also becomes the latest, or the next run would start from the model that was just withdrawn.
    """
    with series.edit_state() as state:
        name = state.champion
        if name is None:
            raise InputError(f"{series.name} has promoted no model, so there is nothing to roll back")

        run = Run(open_store(series.locate(name)))
        previous = state.former.pop()
        if previous:
            _open_run_with_model(series, previous)

        state.champion = previous
        state.latest = previous
        state.pending = None
        champion = previous or "the model that the series began with"
        event = state.add_event(name, "rolled-back", f"the champion is {champion} again")
        move_aliases(run, series, state)
    _announce(run, series, event, progress)
    return event


def move_aliases(run: Run, series: Series, state: SeriesState) -> None:
    """Make the aliases in MLflow's registry match the series' state, if it has registered a model."""
    if state.registered_as is None:
        return
    uri = configured_tracking_uri(run.config)
    if not uri:
        raise InputError(f"{series.name} has aliases in MLflow, which must move too; set MLFLOW_TRACKING_URI")

    from lorimer.runs.series.aliases import set_aliases  # MLflow is slow to import

    # MLflow reserves the alias `latest`.
    names = {"champion": state.champion, "pending": state.pending, "latest-kept": state.latest}
    locations = {alias: series.locate(name) if name else None for alias, name in names.items()}
    set_aliases(uri, state.registered_as, locations)


def _note_new_reward(run: Run) -> str:
    earlier = open_earlier_run(run)
    if earlier is None or earlier.file.reward_description == run.file.reward_description:
        return ""
    return "; it has a new reward, so its scores cannot be compared with those of earlier runs"


def _apply_judgement(run: Run, series: Series, state: SeriesState) -> tuple[EventKind, str]:
    """Change the state as the run's judgement says, and return the kind and text of the event to record."""
    name = get_run_name(run.store)
    if not began_from_latest(run.file, series, state):
        return "set-aside", "the series has moved on, or been rolled back, since it began"
    if run.graph.judge is None:  # the run only rewrote tasks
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
        command = f"lorimer series approve {series.locate(series.name)}"
        return "awaiting-approval", f"{judgement.reason}; `{command}` promotes it"

    state.promote(name)
    return "promoted", judgement.reason


def _open_run_with_model(series: Series, name: str) -> Run:
    run = Run(open_store(series.locate(name)))
    if not run.has_model:
        raise InputError(f"the model of {name} has been removed")
    return run


def _announce(run: Run, series: Series, event: Event, progress: Progress) -> None:
    progress.say(f"{event.run} is {event.kind.replace('-', ' ')}: {event.text}")
    notify(run.config, event.kind, series.locate(event.run), event.text, progress)
