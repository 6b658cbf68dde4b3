"""One stage as a process of its own, as in a container."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.pipeline.context.run_context import RunContext, build_context
from lorimer.pipeline.drivers.sequence import STAGE_FUNCTIONS, run_pipeline
from lorimer.pipeline.loop.peers import Peers, live_key, process_name
from lorimer.pipeline.recovery.retries import count_stored_files, run_with_recovery, run_with_retries
from lorimer.pipeline.stages.rollout import rollout
from lorimer.pipeline.stages.train import train_when_fed
from lorimer.runs.names import ROUNDS
from lorimer.runs.run import Run

_FUNCTIONS: dict[str, Callable[..., None]] = STAGE_FUNCTIONS | {"rollout": rollout, "train": train_when_fed}


def run_stage(
    run: Run, stage: str, number: int | None, worker: int, retries: int, progress: Progress
) -> None:
    name, work = process_name(stage, worker), _FUNCTIONS[stage]
    if number is not None and run.cutoff and run.cutoff.round < number <= run.config.rounds:
        progress.say(f"there is nothing to do: {run.cutoff.text}")
        return
    with ExitStack() as stack:
        if number is not None:
            _check_round(run, stage, number, worker)
            work = partial(work, number=number, **({"worker": worker} if stage == "rollout" else {}))
        stack.enter_context(run.store.lock(name))
        if number is not None and stage == "curriculum":
            run.store.remove(live_key(number))
        if number is not None and stage in ("rollout", "train"):
            stack.enter_context(Peers(run, number).heartbeat(name))

        def on_a_new_bench(work: Callable[[RunContext], None]) -> None:
            context = build_context(run, progress, name)
            try:
                work(context)
            finally:
                context.engine.release()

        def go_back() -> None:
            """Stages that run side by side cannot both take earlier steps again."""
            if stage not in ("rollout", "train"):
                on_a_new_bench(partial(run_pipeline, until=(stage, number)))

        def attempt() -> None:
            run_with_recovery(run, partial(on_a_new_bench, work), progress, name, go_back)

        run_with_retries(attempt, name, retries, progress, partial(count_stored_files, run))


def _check_round(run: Run, stage: str, number: int, worker: int) -> None:
    if stage not in ROUNDS[run.file.goal]:
        raise InputError(f"this run is to {run.file.goal}, which takes no {stage}")
    if number > run.graph.rounds:
        raise InputError(f"--round {number}: the run ends with round {run.graph.rounds}")
    if worker > run.config.cluster.workers:
        raise InputError(f"--worker {worker}: cluster.workers is {run.config.cluster.workers}")
    if worker > 1:  # it would otherwise wait for a peer that cannot start
        run.ledger.check_inputs(run.graph.step("rollout", number))
