"""One stage as a process of its own, as in a container."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from lorimer.errors import InputError, LorimerError
from lorimer.progress import Progress
from lorimer.stages.curriculum import curriculum
from lorimer.stages.evaluate import evaluate
from lorimer.stages.judge import judge
from lorimer.stages.names import ROUNDS
from lorimer.stages.peers import Peers, live_key, process_name
from lorimer.stages.prepare import prepare, probe
from lorimer.stages.publish import publish
from lorimer.stages.retries import with_retries
from lorimer.stages.rollout import rollout
from lorimer.stages.run import Run
from lorimer.stages.synthesis import synthesis
from lorimer.stages.train import train_when_fed
from lorimer.stages.warm_start import warm_start
from lorimer.stages.workbench import Workbench

_FUNCTIONS: dict[str, Callable[..., None]] = {
    **{
        stage.__name__: stage
        for stage in (prepare, probe, curriculum, synthesis, rollout, evaluate, judge, publish)
    },
    "warm-start": warm_start,
    "train": train_when_fed,
}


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
            stack.enter_context(Peers(run, number).alive(name))

        def attempt() -> None:
            bench = Workbench(run, progress, name=name)
            try:
                work(bench)
            finally:
                bench.release_server()

        with_retries(attempt, name, retries, progress, partial(_files_stored, run))


def _files_stored(run: Run) -> int:
    with suppress(LorimerError, OSError):
        return sum(len(run.store.names(step.key)) for step in run.graph.steps)
    return 0


def _check_round(run: Run, stage: str, number: int, worker: int) -> None:
    if stage not in ROUNDS[run.file.goal]:
        raise InputError(f"this run is to {run.file.goal}, which takes no {stage}")
    if number > run.graph.rounds:
        raise InputError(f"--round {number}: the run ends with round {run.graph.rounds}")
    if worker > run.config.cluster.workers:
        raise InputError(f"--worker {worker}: cluster.workers is {run.config.cluster.workers}")
    if worker > 1:  # it would otherwise wait for a peer that cannot start
        run.ledger.check_inputs(run.graph.step("rollout", number))
