"""The start stage opens the run, and refuses what cannot work before anything waits for a GPU."""

from lorimer.config.loading import LoadedConfig
from lorimer.core.progress import Progress
from lorimer.pipeline.context.own_servers import release_waiting_servers
from lorimer.pipeline.context.run_context import CustomParts, build_context
from lorimer.pipeline.startup.opening import check_run, open_run
from lorimer.runs.names import FIRST_STAGE, Goal
from lorimer.runs.run import Run
from lorimer.store.base import Store


def start(loaded: LoadedConfig, store: Store, goal: Goal, progress: Progress) -> Run | None:
    """Return the new or resumed run, or None if the last run of its series is still going."""
    request = check_run(loaded, store, goal, progress, CustomParts())
    with open_run(request, store, [FIRST_STAGE], progress) as run:
        if run is None:
            return None
        release_waiting_servers(run)  # those of an earlier launch have that launch's settings
        build_context(run, progress, FIRST_STAGE).mlflow.check()

    if run.tracking_uri is None:
        progress.warn("nothing goes to MLflow: set tracking.uri or MLFLOW_TRACKING_URI")
    if not request.resumes:
        progress.say(f"the run is {store.locate()}")
    if run.file.earlier:
        progress.say(f"it goes on from {run.file.earlier.location}")
    return run
