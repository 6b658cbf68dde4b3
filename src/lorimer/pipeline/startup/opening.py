"""This module is the start-up of every run, on a laptop as on a cluster: first check it, then open it."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from lorimer.cluster.stage_pod import get_stage_pod
from lorimer.config.loading import LoadedConfig
from lorimer.core.progress import Progress
from lorimer.pipeline.context.model_servers import check_server_answers
from lorimer.pipeline.context.run_context import CustomParts
from lorimer.pipeline.loop.limits import start_clock
from lorimer.pipeline.startup.request import RunRequest, build_request, match_stored_run
from lorimer.pipeline.startup.series_lock import take_turn_in_series
from lorimer.runs.continuation.starting_point import open_earlier_run
from lorimer.runs.names import Goal
from lorimer.runs.outputs import FAILURE, REWARD, RUN_FILE, SKIPPED
from lorimer.runs.run import Run
from lorimer.sandbox.local import LocalSandboxes
from lorimer.store.base import Store
from lorimer.store.documents import save
from lorimer.store.locations import check_writable, make_absolute


def check_run(
    loaded: LoadedConfig, store: Store, goal: Goal, progress: Progress, custom: CustomParts
) -> RunRequest:
    """Refuse a run that cannot work here, or that differs from the one in the store. This writes nothing."""
    stage_pod = get_stage_pod()
    if stage_pod:
        from lorimer.cluster.checks import check_stage_pod

        warning = check_stage_pod(stage_pod, loaded.config.cluster.secrets)
        if warning:
            progress.warn(warning)

    check_writable(make_absolute(store.locate()))
    request = build_request(loaded, store, goal, custom.names, progress.say)
    config = request.file.config
    if not stage_pod and not custom.sandboxes:
        asyncio.run(LocalSandboxes(config.sandbox).check())

    # An unfinished run takes a new URL only after its server has answered, so the stages can wait for it.
    stored_url = Run(store).config.engine.url if store.exists(RUN_FILE) else None
    if config.engine.url and config.engine.url != stored_url and not request.is_finished:
        check_server_answers(config.engine.url)
    return request


@contextmanager
def open_run(
    request: RunRequest, store: Store, stages: Iterable[str], progress: Progress
) -> Iterator[Run | None]:
    """Create or resume the run, and hold those stages' locks during the block.

    The block gets None if the run is skipped, because another run of its series is still going.
    """
    with ExitStack() as locks:
        for stage in stages:
            locks.enter_context(store.lock(stage))
        if not take_turn_in_series(request, store, progress):
            yield None
            return

        run = save_run(request, store)
        if request.resumes:
            progress.say(f"resuming {store.locate()}")
        _warn_of_new_reward(run, progress)
        yield run


def save_run(request: RunRequest, store: Store) -> Run:
    """Write run.json, and clear what an earlier launch has left. Call it under the run's locks."""
    # Compare again, because another process may have started a run here before the locks were taken.
    save(store, RUN_FILE, match_stored_run(request, store).file)
    run = Run(store)
    code = request.reward_code
    if code:
        code.save(run.own_files.write, f"{REWARD}/{code.fingerprint}")
    for notice in (SKIPPED, FAILURE):
        run.own_files.clear(notice)
    start_clock(run)
    return run


def _warn_of_new_reward(run: Run, progress: Progress) -> None:
    earlier = open_earlier_run(run) if run.config.series else None
    if earlier and earlier.file.reward_description != run.file.reward_description:
        progress.warn(
            f"the series' reward was {earlier.file.reward_description}, and is now "
            f"{run.file.reward_description}; the champion will be scored again under it, but the scores of "
            "earlier runs cannot be compared with this run's"
        )
