"""This module lets only one run of a series go at a time.

An orchestrator promises that only among the runs of one schedule, and not for a run that is started by hand.
"""

from contextlib import ExitStack, suppress

from lorimer.cluster.stage_pod import WORKFLOW_LABEL, StagePod, get_stage_pod
from lorimer.core.errors import Busy, LorimerError
from lorimer.core.progress import Progress
from lorimer.pipeline.startup.request import RunRequest
from lorimer.runs import outputs
from lorimer.runs.graph import INHERITED
from lorimer.runs.names import STAGES
from lorimer.runs.series.earlier import began_from_latest
from lorimer.runs.series.state import ActiveRun, Origin, Series, SeriesState, get_run_name
from lorimer.runs.series.webhook import notify
from lorimer.store.base import Store
from lorimer.store.documents import save
from lorimer.store.locations import open_store

_ENDED_PHASES = ("Succeeded", "Failed", "Error")


def take_turn_in_series(request: RunRequest, store: Store, progress: Progress) -> bool:
    """Make this the series' active run, and tell whether it may go ahead. Call it under the run's lock.

    A run that may not is skipped, and a notice in its folder says why.
    """
    config = request.file.config
    if not config.series or request.file.goal == "evaluate" or request.is_finished:
        return True

    name = get_run_name(store)
    series = Series.beside(store, config.series)
    event = None
    with series.edit_state() as state:
        other = state.active if state.active and state.active.run != name else None
        skip_reason = _find_reason_to_skip(request, series, state, other)
        if skip_reason:
            event = state.add_event(name, "skipped", skip_reason)
        else:
            if other and not open_store(series.locate(other.run)).exists(outputs.FAILURE):
                event = state.add_event(other.run, "failed", "it was stopped or killed before it finished")
            _make_active(name, request.file, series, state)

    if event:
        notify(config, event.kind, series.locate(event.run), event.text, progress)
    if skip_reason:
        save(store, outputs.SKIPPED, outputs.Notice(text=skip_reason))
        progress.say(f"skipped {store.locate()}: {skip_reason}")
    return not skip_reason


def _find_reason_to_skip(
    request: RunRequest, series: Series, state: SeriesState, other: ActiveRun | None
) -> str | None:
    if other and _is_still_running(series, other):
        return f"{other.run} was still running"
    if not request.resumes and not began_from_latest(request.file, series, state):
        return "the last run ended only after this one had chosen its model"
    return None


def _make_active(name: str, file: outputs.RunFile, series: Series, state: SeriesState) -> None:
    if not (state.latest or state.champion or state.pending):
        _record_origin(name, file, series, state)
    if name not in state.runs:
        state.runs.append(name)
    state.active = ActiveRun(run=name, workflow=_find_own_workflow())


def _record_origin(name: str, file: outputs.RunFile, series: Series, state: SeriesState) -> None:
    """Record the model that the series begins with, and keep retention from deleting it."""
    if file.start and file.start.has_weights:
        state.origin = Origin(model=f"{series.locate(name)}/{INHERITED}/{outputs.MODEL}", revision=None)
        return
    state.origin = Origin(model=file.base_model, revision=file.model_revision)
    if file.earlier and not file.start:
        notice = outputs.Notice(text=f"{series.locate(series.name)} begins with this model")
        with suppress(LorimerError, OSError):  # that run may be someone else's, and read-only
            save(open_store(file.earlier.location), outputs.PINNED, notice)


def _find_own_workflow() -> tuple[str, str, str] | None:
    """Return the namespace, name and uid of the Workflow that this pod belongs to."""
    stage_pod = get_stage_pod()
    if stage_pod is None or stage_pod.workflow is None:
        return None
    return stage_pod.api.namespace, stage_pod.workflow["name"], stage_pod.workflow["uid"]


def _is_still_running(series: Series, active: ActiveRun) -> bool:
    # Between two stages, or while one is queued, nothing holds a lock. Only the Workflow can tell then.
    stage_pod = get_stage_pod()
    if stage_pod and active.workflow:
        namespace, name, uid = active.workflow
        if namespace == stage_pod.api.namespace and _is_workflow_running(stage_pod, name, uid):
            return True

    store = open_store(series.locate(active.run))
    if not store.exists(outputs.RUN_FILE) and not store.names(".locks"):
        return False
    try:
        with ExitStack() as locks:
            for stage in STAGES:
                locks.enter_context(store.lock(stage))
    except Busy:
        return True
    return False


def _is_workflow_running(stage_pod: StagePod, name: str, uid: str) -> bool:
    from lorimer.cluster.api import ForbiddenError
    from lorimer.cluster.workflows import is_workflow_over

    try:
        return not is_workflow_over(stage_pod.api, name, uid)
    except ForbiddenError:  # its pods are the next best evidence
        pods = stage_pod.api.list("pods", {WORKFLOW_LABEL: name})["items"]
        return any(pod["status"]["phase"] not in _ENDED_PHASES for pod in pods)
