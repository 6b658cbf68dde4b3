"""Every arm of a question with every seed, a few at a time."""

import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from experiments.findings import Arms
from experiments.kept import KeptTrials
from experiments.question import Question
from experiments.trials import ExamTasks, name_of_run, train, trial_of
from lorimer.runs import outputs
from lorimer.runs.run import Run


def run_arms(
    question: Question,
    seeds: Sequence[int],
    overrides: list[str],
    tasks: ExamTasks | None,
    out: Path,
    trials_at: Path,
    jobs: int,
) -> Arms:
    kept = KeptTrials(trials_at, question, overrides, tasks)
    trials = kept.finished(seeds)

    def one(arm: str, seed: int, leader: Future[Run] | None) -> Run:
        inherited = _warm_start_of(leader.result()) if leader else []
        loaded = question.settings(arm, seed, [*overrides, *inherited])
        folder = out / name_of_run(loaded)
        sys.stderr.write(f"{arm}, seed {seed}: {folder}.log\n")  # one write, or two threads' lines mix
        run = train(loaded, folder, jobs)
        trials[arm, seed] = trial_of(run, question.exams, tasks, jobs)
        kept.add(arm, seed, trials[arm, seed])
        return run

    wanted = [(arm, seed) for seed in seeds for arm in question.arms if (arm, seed) not in trials]
    first = next(iter(question.arms)) if question.shares_warm_start else None
    pool = ThreadPoolExecutor(jobs)
    try:
        # Leaders are first in the queue, so nothing waits for a run that has not begun.
        leaders = {seed: pool.submit(one, arm, seed, None) for arm, seed in wanted if arm == first}
        others = [pool.submit(one, arm, seed, leaders.get(seed)) for arm, seed in wanted if arm != first]
        for future in (*leaders.values(), *others):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return {arm: [trials[arm, seed] for seed in seeds] for arm in question.arms}


def _warm_start_of(run: Run) -> list[str]:
    if not (step := run.graph.warm_start):
        return []
    without = ("demonstrations=0", 'teacher.url=""', 'teacher.model=""')
    return [f"model={run.store.locate(step / outputs.MODEL)}", *(f"warm_start.{one}" for one in without)]
