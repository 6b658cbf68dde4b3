"""This driver runs one stage as a process of its own, which is what each container of a pipeline does."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from lorimer.cluster.stage_pod import get_stage_pod
from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.pipeline.context.own_servers import release_waiting_servers
from lorimer.pipeline.context.run_context import RunContext, build_context
from lorimer.pipeline.drivers.gpu_turns import must_begin_without_servers, should_keep_servers
from lorimer.pipeline.drivers.sequence import STAGE_FUNCTIONS, StageCall, run_stages
from lorimer.pipeline.loop.peers import Peers, live_key, process_name
from lorimer.pipeline.recovery.retries import count_stored_files, run_with_recovery, run_with_retries
from lorimer.runs.names import ROUND_STAGES_BY_GOAL
from lorimer.runs.run import Run

_SIDE_BY_SIDE = ("rollout", "train")


def run_stage(
    run: Run, stage: str, round_number: int | None, worker: int, retries: int, progress: Progress
) -> None:
    """Run one stage under its lock, with retries and with recovery from damaged files."""
    arguments = []
    if round_number is not None:
        if run.cutoff and run.cutoff.round < round_number <= run.config.rounds:
            progress.say(f"there is nothing to do: {run.cutoff.text}")
            return
        _check_round(run, stage, round_number, worker)
        arguments = [round_number, worker] if stage == "rollout" else [round_number]
    name = process_name(stage, worker)

    def run_in_new_context(work: Callable[[RunContext], None]) -> None:
        # Rollout and train are separate processes here, so they cannot share a model.
        context = build_context(run, progress, name, needs_servers=stage in _SIDE_BY_SIDE)
        try:
            work(context)
        except Exception:
            release_waiting_servers(run)  # the run may end here, or recovery may rewrite their model
            raise
        finally:
            context.engine.release()

    def run_this_stage(context: RunContext) -> None:
        if must_begin_without_servers(run, stage):
            release_waiting_servers(run)
        STAGE_FUNCTIONS[stage](context, *arguments)
        if should_keep_servers(run, StageCall(stage, round_number)):
            context.engine.hand_over()

    def redo_earlier_stages() -> None:
        if stage not in _SIDE_BY_SIDE:  # these two would both redo them, at the same time
            run_in_new_context(partial(run_stages, until=StageCall(stage, round_number)))

    with ExitStack() as stack:
        stack.enter_context(run.store.lock(name))
        _ensure_janitor(run, progress)
        if round_number is not None and stage == "curriculum":
            run.store.remove(live_key(round_number))  # the messages of an earlier launch of this round
        if round_number is not None and stage in _SIDE_BY_SIDE:
            stack.enter_context(Peers(run, round_number).heartbeat(name))

        work = partial(run_in_new_context, run_this_stage)
        attempt = partial(run_with_recovery, run, work, progress, name, redo_earlier_stages)
        run_with_retries(attempt, name, retries, progress, partial(count_stored_files, run))


def _ensure_janitor(run: Run, progress: Progress) -> None:
    stage_pod = get_stage_pod()
    if stage_pod:
        from lorimer.cluster.janitor_job import ensure_janitor

        ensure_janitor(stage_pod, run.config.cluster.role("stage"), progress.warn)


def _check_round(run: Run, stage: str, round_number: int, worker: int) -> None:
    if stage not in ROUND_STAGES_BY_GOAL[run.file.goal]:
        raise InputError(f"this run is to {run.file.goal}, which takes no {stage}")
    if round_number > run.graph.rounds:
        raise InputError(f"--round {round_number}: the run ends with round {run.graph.rounds}")
    if worker > run.config.cluster.workers:
        raise InputError(f"--worker {worker}: cluster.workers is {run.config.cluster.workers}")
    if worker > 1:  # it would otherwise wait for a first worker that cannot start
        run.ledger.check_inputs(run.graph.unit("rollout", round_number))
