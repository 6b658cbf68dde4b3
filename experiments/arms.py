"""This module runs every arm of a question with every seed, a few runs at a time."""

import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import product
from pathlib import Path

from experiments.question import Question
from experiments.saved_trials import SavedTrials
from experiments.tables import Arms
from experiments.trials import EvaluationTasks, measure_trial, name_run, train
from lorimer.runs import outputs
from lorimer.runs.run import Run


def run_arms(
    question: Question,
    seeds: Sequence[int],
    overrides: list[str],
    tasks: EvaluationTasks | None,
    out: Path,
    trials_folder: Path,
    jobs: int,
) -> Arms:
    """Return every arm's trials, after running those that are not saved yet."""
    saved = SavedTrials(trials_folder, question, overrides, tasks)
    trials = saved.load(seeds)

    def run_trial(arm: str, seed: int, warm_start_run: Future[Run] | None) -> Run:
        warm_start_overrides = _reuse_warm_start(warm_start_run.result()) if warm_start_run else []
        loaded = question.load_arm(arm, seed, [*overrides, *warm_start_overrides])
        folder = out / name_run(loaded)
        # print would write twice, and the lines of two threads could then mix.
        sys.stderr.write(f"{arm}, seed {seed}: {folder}.log\n")
        run = train(loaded, folder, jobs)
        trials[arm, seed] = measure_trial(run, question.evaluation_harnesses, tasks, jobs)
        saved.add(arm, seed, trials[arm, seed])
        return run

    missing = [(arm, seed) for seed, arm in product(seeds, question.arms) if (arm, seed) not in trials]
    warm_start_arm = next(iter(question.arms)) if question.shares_warm_start else None
    pool = ThreadPoolExecutor(jobs)
    try:
        # The runs that make a warm start are queued first, so that nothing waits for a run that cannot begin.
        warm_start_runs = {
            seed: pool.submit(run_trial, arm, seed, None) for arm, seed in missing if arm == warm_start_arm
        }
        other_runs = [
            pool.submit(run_trial, arm, seed, warm_start_runs.get(seed))
            for arm, seed in missing
            if arm != warm_start_arm
        ]
        for future in (*warm_start_runs.values(), *other_runs):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return {arm: [trials[arm, seed] for seed in seeds] for arm in question.arms}


def _reuse_warm_start(run: Run) -> list[str]:
    """Return the overrides that make another run start from this run's warm start, and skip its own."""
    if not run.graph.warm_start:
        return []
    return [
        f"model={run.store.locate(run.graph.warm_start / outputs.MODEL)}",
        "warm_start.demonstrations=0",
        'warm_start.teacher.url=""',
        'warm_start.teacher.model=""',
    ]
