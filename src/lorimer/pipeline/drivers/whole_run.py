"""A whole run on this machine, from its first checks to its retries."""

import asyncio
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.config.loading import LoadedConfig
from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.pipeline.context.engines import InProcessEngine
from lorimer.pipeline.context.run_context import CustomParts, build_context
from lorimer.pipeline.devices import check_gpus
from lorimer.pipeline.drivers.sequence import run_pipeline
from lorimer.pipeline.recovery.failure import Known, reporting
from lorimer.pipeline.recovery.retries import count_stored_files, run_with_recovery, run_with_retries
from lorimer.pipeline.startup.claim import check_claim
from lorimer.pipeline.startup.series_lock import take_turn
from lorimer.runs.names import STAGES, Goal
from lorimer.runs.outputs import RUN_FILE
from lorimer.runs.run import Run
from lorimer.sandbox.local import LocalSandboxes
from lorimer.store.base import Store
from lorimer.store.locations import check_writable, is_remote, make_absolute, open_store

if TYPE_CHECKING:
    from lorimer.model.policy import Policy


def run_locally(
    loaded: LoadedConfig, out: str, goal: Goal, progress: Progress, own: CustomParts
) -> Run | None:
    """None if its series skips it. Whatever can be refused is refused before the folder is touched."""
    store = open_store(out)
    with reporting("the run", make_absolute(store.locate()), progress) as known:
        known.config = loaded.config
        known.store = None if store.exists(RUN_FILE) else store  # a refusal must not mark a run that is there
        return _run(loaded, store, goal, known, progress, own)


def _run(
    loaded: LoadedConfig, store: Store, goal: Goal, known: Known, progress: Progress, own: CustomParts
) -> Run | None:
    check_writable(make_absolute(store.locate()))
    claim = check_claim(loaded, store, goal, own.names)
    if not own.sandboxes:
        asyncio.run(LocalSandboxes(claim.file.config.sandbox).check())
    check_gpus(claim.file.config)
    base = None
    if not claim.resumes:
        earlier = claim.file.earlier
        progress.say(f"going on from {earlier.location}" if earlier else f"loading {loaded.config.model}")
        try:
            base = _base_model(claim.model_folder, loaded.config, goal)
        except InputError as error:
            raise loaded.error_at("model", error) from error
    with ExitStack() as stack:
        for name in STAGES:
            stack.enter_context(store.lock(name))
        if not take_turn(claim, store, progress):
            return None
        known.store = store
        context = build_context(claim.stake(store), progress, custom=own, base_policy=base)
        del base  # or it would stay in memory beside each model that replaces it
        if claim.resumes:
            progress.say(f"resuming {store.locate()}")

        def work() -> None:
            try:
                run_pipeline(context)
            finally:
                context.engine.release()

        # Only another process can fail and then be well again.
        retries = 2 if not isinstance(context.engine, InProcessEngine) or is_remote(store.locate()) else 0
        run_with_retries(
            partial(run_with_recovery, context.run, work, progress),
            "the run",
            retries,
            progress,
            partial(count_stored_files, context.run),
        )
    return context.run


def _base_model(folder: Path, config: Config, goal: Goal) -> "Policy | None":
    """Refuses a model that the run could not use. Gives None if other processes will hold it."""
    from lorimer.gateway.template import load_template
    from lorimer.model.loading.layout import inspect_model_folder
    from lorimer.model.policy import Policy

    load_template(folder).configure(config.episode)
    if config.engine.url and goal != "train":  # only that server loads the weights
        return None
    layout = inspect_model_folder(folder)
    if goal == "train":
        layout.check_trainable()
    if config.needs_server:
        return None
    return Policy(folder, config.episode.context_tokens, config.train.precision, layout)
