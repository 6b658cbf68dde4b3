"""The train stage learns from each of a round's batches, and saves the round's model.

The work itself is in loop/train_loop.py. This module runs that loop in this process, or launches the ranks
that run it and watches them.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from lorimer.core.errors import BatchLostError, LorimerError, NonRetryableError, UpstreamStageError
from lorimer.core.records import Document
from lorimer.core.signals import terminated
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.launch.launcher import TRAINER_FOLDER, launch_ranks, open_in_process_trainer
from lorimer.pipeline.loop import weight_sync
from lorimer.pipeline.loop.peers import Peers, live_key
from lorimer.pipeline.loop.stored_routing import remove_routing
from lorimer.pipeline.loop.train_loop import STOP_REQUEST, STOPPING_NOTICE, TrainLoop
from lorimer.runs import outputs
from lorimer.runs.continuation.newest_checkpoint import find_numbered_folders, list_saved_steps
from lorimer.runs.run import Run
from lorimer.training.distributed.reports import RankMonitor

# Ranks that are waiting for a batch see a request to stop well within this time.
_STOP_REQUEST_SECONDS = 3.0
# These end a run while its trainer is still sound. SIGTERM arrives as KeyboardInterrupt too.
_IN_PROCESS_STOPS = (KeyboardInterrupt, NonRetryableError, BatchLostError)
_RANKS_STOPS = (KeyboardInterrupt, UpstreamStageError)


@contextmanager
def in_process_training(context: RunContext, round_number: int) -> Iterator[TrainLoop]:
    """Yield a loop that trains the embedded engine's own model. The block must `run` and `finish` it."""
    model_key = context.run.graph.unit("train", round_number) / outputs.MODEL
    with open_in_process_trainer(context, round_number, model_key) as trainer:
        loop = TrainLoop(context, round_number, trainer, on_step=lambda _: context.mlflow.try_sync())
        try:
            with _save_on(_IN_PROCESS_STOPS, loop.save_if_between_steps):
                yield loop
        finally:
            loop.wait_for_upload()
    _complete_round(context, round_number)


def train(context: RunContext, round_number: int, check: Callable[[], None] = lambda: None) -> None:
    """Train under torchrun, beside a rollout stage that stores the batches. `check` may raise, to stop."""
    run = context.run
    unit = run.graph.unit("train", round_number)
    if run.ledger.is_done(unit):
        return
    run.store.remove(TRAINER_FOLDER)  # the pods of a stage that was killed may still be training
    run.ledger.begin(unit)
    # A stage that was killed may have left a request to stop, or servers that wait for the end of an update.
    run.store.remove(live_key(round_number, STOP_REQUEST))
    _abandon_weight_sync(run, round_number)

    def needs_no_more_batches() -> bool:
        check()
        return ranks.poll() or _has_all_batches(run, round_number)

    try:
        with (
            launch_ranks(context, round_number, on_step=lambda _: context.mlflow.try_sync()) as ranks,
            _save_on(_RANKS_STOPS, lambda: _ask_ranks_to_save(context, round_number, ranks, check)),
        ):
            Peers(run, round_number).wait("rollout", needs_no_more_batches)
            ranks.wait(check)
    finally:
        with suppress(LorimerError, OSError):
            _abandon_weight_sync(run, round_number)
    _complete_round(context, round_number)


def train_when_fed(context: RunContext, round_number: int) -> None:
    """Train once there are batches. A trainer that started first could take the only GPU, and hang."""
    run = context.run
    run.ledger.check_inputs(run.graph.unit("train", round_number))

    def is_fed() -> bool:
        if context.config.train.trains_after_rollouts:
            return run.ledger.is_done(run.graph.unit("rollout", round_number))
        return run.batch_count(round_number) > 0

    Peers(run, round_number).wait("rollout", is_fed)
    train(context, round_number)


def _has_all_batches(run: Run, round_number: int) -> bool:
    last_step = run.last_step(round_number)
    # Counting the batches takes a request for each, so it waits until the last one exists.
    has_last = run.store.exists(run.batch_key(round_number, last_step))
    return has_last and run.batch_count(round_number) >= last_step


@contextmanager
def _save_on(stops: tuple[type[BaseException], ...], save: Callable[[], None]) -> Iterator[None]:
    """Call `save` if one of these ends the block, so that a run which continues this one loses no step."""
    try:
        yield
    except stops:
        with suppress(LorimerError, OSError):
            save()
        raise


def _ask_ranks_to_save(
    context: RunContext, round_number: int, ranks: RankMonitor, check: Callable[[], None]
) -> None:
    """Wait while the ranks save their state. Only Ctrl-C waits for a step that they are in the middle of."""
    run = context.run
    if not _has_unsaved_batches(run, round_number):
        return
    is_ctrl_c = isinstance(sys.exception(), KeyboardInterrupt) and not terminated.is_set()
    if is_ctrl_c:
        context.progress.say(STOPPING_NOTICE)

    key = live_key(round_number, STOP_REQUEST)
    run.save(key, Document())
    deadline = math.inf if is_ctrl_c else time.monotonic() + _STOP_REQUEST_SECONDS
    check_while_waiting = check if is_ctrl_c else lambda: None
    while run.store.exists(key):
        if ranks.poll(timeout=0.1) or time.monotonic() > deadline:
            return
        check_while_waiting()
    ranks.wait(check_while_waiting)


def _has_unsaved_batches(run: Run, round_number: int) -> bool:
    unit = run.graph.unit("train", round_number)
    steps_saved = list_saved_steps(run, unit)
    return run.batch_count(round_number) > max(steps_saved, default=0)


def _abandon_weight_sync(run: Run, round_number: int) -> None:
    """Have the model servers replaced if the ranks died while sending weights, as they may have only some."""
    key = live_key(round_number, weight_sync.SENDING)
    if not run.store.exists(key):
        return
    servers = weight_sync.find_announcement(run, round_number)
    if servers:
        text = "the new weights did not arrive: the trainer failed while sending them"
        weight_sync.report_server_failure(run, round_number, servers, text)
    run.store.remove(key)


def _complete_round(context: RunContext, round_number: int) -> None:
    """Mark the stage as done, and remove the states, adapters and routing that are no longer needed."""
    run = context.run
    unit = run.graph.unit("train", round_number)
    if not any(metrics.tokens_computed for metrics in run.load_step_metrics(unit)):
        context.progress.warn(
            f"round {round_number} taught nothing: within each group, every episode got the same reward. "
            "If none passed, try a warm start, easier tasks, or higher limits under [episode]"
        )
    run.ledger.finish(unit)

    # A state is three times the size of the model, and only the newest is of use.
    for name in (outputs.INTERIM_STATE, outputs.ADAPTER):
        for key in find_numbered_folders(run, unit, name).values():
            run.own_files.clear(key)
    previous_unit = weight_sync.find_unit_to_train_on(run, round_number)
    if previous_unit:
        run.own_files.clear(previous_unit / outputs.FINAL_STATE)

    remove_routing(run, round_number, range(1, run.batch_count(round_number) + 1))
