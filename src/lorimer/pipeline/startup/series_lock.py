"""One run of a series at a time. The engines promise that only among the runs of one schedule."""

from contextlib import ExitStack, suppress

from lorimer.cluster.stage_pod import WORKFLOW_LABEL, StagePod, get_stage_pod
from lorimer.core.errors import Busy, LorimerError
from lorimer.core.progress import Progress
from lorimer.pipeline.startup.claim import Claim
from lorimer.runs import outputs
from lorimer.runs.names import STAGES
from lorimer.runs.series.earlier import began_from_latest
from lorimer.runs.series.state import ActiveRun, Origin, Series, SeriesState, get_run_name
from lorimer.runs.series.webhook import notify
from lorimer.store.base import Store
from lorimer.store.documents import save
from lorimer.store.locations import open_store

_ENDED = ("Succeeded", "Failed", "Error")


def take_turn(claim: Claim, store: Store, progress: Progress) -> bool:
    """Call it under the run's lock. False, with a note in its folder, if the run is skipped."""
    file, config, name = claim.file, claim.file.config, get_run_name(store)
    if not config.series or file.goal == "evaluate" or claim.is_finished:
        return True
    series, news = Series.beside(store, config.series), []
    with series.edit_state() as state:
        other = state.active.run if state.active and state.active.run != name else None
        if other and state.active and _is_going(series, state.active):
            news.append(state.add_event(name, "skipped", f"{other} was still running"))
        elif not claim.resumes and not began_from_latest(file, series, state):
            news.append(
                state.add_event(
                    name, "skipped", "the last run ended only after this one had chosen its model"
                )
            )
        else:
            if other and not open_store(series.locate(other)).exists(outputs.FAILURE):
                news.append(state.add_event(other, "failed", "it was stopped or killed before it finished"))
            if not (state.latest or state.champion or state.pending):
                _begin(file, series, state)
            state.runs += [] if name in state.runs else [name]
            state.active = _own_launch(name)
    is_skipped = any(event.kind == "skipped" for event in news)
    for event in news:
        notify(config, event.kind, series.locate(event.run), event.text, progress)
    if is_skipped:
        save(store, outputs.SKIPPED, outputs.Notice(text=news[0].text))
        progress.say(f"skipped {store.locate()}: {news[0].text}")
    return not is_skipped


def _begin(file: outputs.RunFile, series: Series, state: SeriesState) -> None:
    state.origin = Origin(model=file.base_model, revision=file.model_revision)
    if file.earlier:
        with suppress(LorimerError, OSError):  # it may be someone else's, and read-only
            notice = outputs.Notice(text=f"{series.locate(series.name)} begins with this model")
            save(open_store(file.earlier.location), outputs.PINNED, notice)


def _own_launch(run: str) -> ActiveRun:
    site = get_stage_pod()
    owner = next((one for one in site.owners if one["kind"] == "Workflow"), None) if site else None
    return ActiveRun(
        run=run, workflow=(site.api.namespace, owner["name"], owner["uid"]) if site and owner else None
    )


def _is_going(series: Series, launch: ActiveRun) -> bool:
    """Between two stages, or while one is queued, nothing holds a lock. Then only its Workflow can tell."""
    site = get_stage_pod()
    if (
        site
        and launch.workflow
        and launch.workflow[0] == site.api.namespace
        and _is_running(site, *launch.workflow[1:])
    ):
        return True
    store = open_store(series.locate(launch.run))
    if not store.exists(outputs.RUN_FILE) and not store.names(".locks"):
        return False
    try:
        with ExitStack() as stack:
            for stage in STAGES:
                stack.enter_context(store.lock(stage))
    except Busy:
        return True
    return False


def _is_running(site: StagePod, name: str, uid: str) -> bool:
    from lorimer.cluster.api import ForbiddenError, NotFoundError

    with suppress(ForbiddenError):
        try:
            workflow = site.api.get("workflows", name)
        except NotFoundError:
            return False
        return workflow["metadata"]["uid"] == uid and workflow.get("status", {}).get("phase") not in _ENDED
    pods = site.api.list("pods", {WORKFLOW_LABEL: name})["items"]
    return any(pod["status"]["phase"] not in _ENDED for pod in pods)
