"""The start stage: refuse what cannot work before anything waits for a GPU, and open the run."""

import asyncio

from lorimer.cluster.stage_pod import get_stage_pod
from lorimer.config.loading import LoadedConfig
from lorimer.core.progress import Progress
from lorimer.pipeline.startup.claim import check_claim
from lorimer.pipeline.startup.series_lock import take_turn
from lorimer.report.page import render_report
from lorimer.runs.names import FIRST_STAGE, Goal
from lorimer.runs.run import Run
from lorimer.runs.tracking.sync import MlflowSync
from lorimer.sandbox.local import LocalSandboxes
from lorimer.store.base import Store


def start(loaded: LoadedConfig, store: Store, goal: Goal, progress: Progress) -> Run | None:
    """None if it is skipped, because the last run of its series is still going."""
    if site := get_stage_pod():
        from lorimer.cluster.checks import check_stage_pod

        if warning := check_stage_pod(site, loaded.config.cluster.secrets):
            progress.warn(warning)
    else:
        asyncio.run(LocalSandboxes(loaded.config.sandbox).check())
    claim = check_claim(loaded, store, goal)
    with store.lock(FIRST_STAGE):
        if not take_turn(claim, store, progress):
            return None
        run = claim.stake(store)
        MlflowSync(run, progress, render_report).check()
        if run.tracking_uri is None:
            progress.warn("nothing goes to MLflow: set tracking.uri or MLFLOW_TRACKING_URI")
    progress.say(f"{'resuming' if claim.resumes else 'the run is'} {store.locate()}")
    if run.file.earlier:
        progress.say(f"it goes on from {run.file.earlier.location}")
    return run
