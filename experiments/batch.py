"""Every arm of a question with every seed, a few at a time."""

import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from experiments.findings import Arms
from experiments.question import Question
from experiments.trials import Trial, folder_of, train, trial_of
from lorimer.runs import outputs
from lorimer.runs.run import Run

_Finished = Future[tuple[Run, Trial]]


def run_arms(
    question: Question, seeds: Sequence[int], overrides: list[str], tasks: Path | None, out: Path, jobs: int
) -> Arms:
    first, *others = question.arms

    def one(arm: str, seed: int, leader: _Finished | None = None) -> tuple[Run, Trial]:
        inherited = _warm_start_of(leader.result()[0]) if leader and question.shares_warm_start else []
        loaded = question.settings(arm, seed, [*overrides, *inherited])
        print(f"{arm}, seed {seed}: {(folder := folder_of(loaded, out))}.log", file=sys.stderr)
        run = train(loaded, folder, jobs)
        return run, trial_of(run, question.exams, tasks, jobs)

    pool = ThreadPoolExecutor(jobs)
    try:
        # Leaders are first in the queue, so nothing waits for a run that has not begun.
        runs = {(first, seed): pool.submit(one, first, seed) for seed in seeds}
        runs |= {
            (arm, seed): pool.submit(one, arm, seed, runs[first, seed]) for seed in seeds for arm in others
        }
        trials = {key: future.result()[1] for key, future in runs.items()}
    finally:
        pool.shutdown(cancel_futures=True)
    return {arm: [trials[arm, seed] for seed in seeds] for arm in question.arms}


def _warm_start_of(run: Run) -> list[str]:
    if not (step := run.graph.warm_start):
        return []
    return [f"model={run.store.locate(step / outputs.MODEL)}", "warm_start.demonstrations=0"]
