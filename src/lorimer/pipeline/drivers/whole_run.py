"""This driver runs all of a run's stages in this process, and keeps the model loaded between them."""

import shlex
from functools import partial
from typing import TYPE_CHECKING

from lorimer.config.loading import LoadedConfig
from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.metrics.endpoint import serve_metrics
from lorimer.pipeline.context.engines import InProcessEngine
from lorimer.pipeline.context.run_context import CustomParts, RunContext, build_context
from lorimer.pipeline.devices import check_gpus, find_trainer_share
from lorimer.pipeline.drivers.sequence import run_stages
from lorimer.pipeline.recovery.failure import report_failure
from lorimer.pipeline.recovery.retries import count_stored_files, run_with_recovery, run_with_retries
from lorimer.pipeline.startup.opening import check_run, open_run
from lorimer.pipeline.startup.request import RunRequest
from lorimer.runs.names import STAGES, Goal
from lorimer.runs.outputs import RUN_FILE
from lorimer.runs.run import Run
from lorimer.store.locations import is_remote, make_absolute, open_store

if TYPE_CHECKING:
    from lorimer.model.policy import Policy

_RETRIES = 2


def run_locally(
    loaded: LoadedConfig, out: str, goal: Goal, progress: Progress, custom: CustomParts
) -> Run | None:
    """Start or resume the run in `out`, and return it when it has finished, or None if its series skips it.

    Whatever can be refused is refused before the folder is touched.
    """
    serve_metrics()
    store = open_store(out)
    with report_failure("the run", make_absolute(store.locate()), progress) as target:
        target.config = loaded.config
        target.store = None if store.exists(RUN_FILE) else store  # a refusal must not mark an existing run

        request = check_run(loaded, store, goal, progress, custom)
        check_gpus(request.file.config)
        base_policy = None if request.resumes else _load_base_model(request, progress)

        with open_run(request, store, STAGES, progress) as run:
            if run is None:
                return None
            target.store = store
            if not request.is_finished:
                progress.say(f"to see it live: lorimer watch {shlex.quote(store.locate())}")
            context = build_context(run, progress, custom=custom, base_policy=base_policy)
            del base_policy  # or it would stay in memory beside each model that replaces it
            _run_to_the_end(context)
            return run


def _run_to_the_end(context: RunContext) -> None:
    run = context.run

    def attempt() -> None:
        try:
            run_stages(context)
        finally:
            context.engine.release()

    # Only another process, such as a model server or S3, can fail and then work again.
    is_self_contained = isinstance(context.engine, InProcessEngine) and not is_remote(run.store.locate())
    run_with_retries(
        partial(run_with_recovery, run, attempt, context.progress),
        "the run",
        0 if is_self_contained else _RETRIES,
        context.progress,
        partial(count_stored_files, run),
    )


def _load_base_model(request: RunRequest, progress: Progress) -> "Policy | None":
    """Refuse a model that the run could not use, and load it unless other processes will hold it."""
    config = request.loaded.config
    earlier = request.file.earlier
    progress.say(f"going on from {earlier.location}" if earlier else f"loading {config.model}")

    # These take seconds to import, so they come after the message.
    from lorimer.gateway.template import load_template
    from lorimer.model.loading.layout import inspect_model_folder
    from lorimer.model.policy import Policy
    from lorimer.model.splitting import check_splittable
    from lorimer.pipeline.memory_check import check_estimate_before_run

    folder = request.model_folder
    trains = request.file.goal == "train"
    try:
        load_template(folder).configure(config.episode)
        if config.engine.url and not trains:  # only that server loads the weights
            return None
        layout = inspect_model_folder(folder)
        if trains:
            layout.check_trainable()
            check_splittable(layout.skeleton, config.train.sequence_parallel, config.episode.context_tokens)
            check_estimate_before_run(config, folder, find_trainer_share(config), progress)
        if config.needs_server:
            return None
        return Policy(folder, config.episode.context_tokens, config.train.precision, layout)
    except InputError as error:
        raise request.loaded.error_at("model", error) from error
