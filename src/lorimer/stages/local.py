"""Running stages in this process: one alone, or the whole pipeline with the model kept loaded."""

from collections import Counter
from collections.abc import Callable

from lorimer.config import BUILTIN
from lorimer.progress import Work
from lorimer.stages.curriculum import curriculum
from lorimer.stages.evaluate import evaluate
from lorimer.stages.prepare import prepare
from lorimer.stages.publish import publish
from lorimer.stages.rollout import finish_rollout, play_batch, rollout
from lorimer.stages.run import Run
from lorimer.stages.synthesis import synthesis
from lorimer.stages.train import Learner, train
from lorimer.stages.workbench import Workbench

STAGE_FUNCTIONS: dict[str, Callable[..., None]] = {
    stage.__name__: stage for stage in (prepare, curriculum, synthesis, rollout, train, evaluate, publish)
}


def run_pipeline(bench: Workbench) -> None:
    bench.progress.expect(_work_left(bench.run))
    prepare(bench)
    for number in range(1, bench.config.rounds + 1):
        bench.progress.expect(_work_left(bench.run))
        curriculum(bench, number)
        synthesis(bench, number)
        _rollout_and_train(bench, number)
        evaluate(bench, number)
    publish(bench)


def _rollout_and_train(bench: Workbench, number: int) -> None:
    """They take turns on one copy of the model, so no weights pass through the store."""
    run = bench.run
    steps = [run.graph.step("rollout", number), run.graph.step("train", number)]
    if all(map(run.ledger.is_done, steps)):
        return
    for step in steps:
        run.ledger.begin(step)
    learner = Learner(bench, number)
    for at in range(learner.steps_done + 1, bench.config.train.steps + 1):
        if at > run.batch_count(number):
            play_batch(bench, number, at, learner.policy)
        learner.learn()
    finish_rollout(bench, number)
    learner.finish()


def _work_left(run: Run) -> Counter[Work]:
    config, graph, is_done = run.config, run.graph, run.ledger.is_done
    seeds = len(run.pool(0)) if is_done(graph.tasks) else config.builtin.count
    per_step = config.train.tasks_per_step * config.train.group_size
    work: Counter[Work] = Counter()
    if not is_done(graph.tasks) and config.tasks == BUILTIN:
        work["gate"] += seeds + config.builtin.held_out
    if graph.warm_start and not is_done(graph.warm_start):
        work["imitation"] += config.warm_start.demonstrations
    if not is_done(graph.probes):
        work["probe"] += seeds * config.curriculum.probes
    unscored = sum(not is_done(checkpoint.scored_by) for checkpoint in graph.checkpoints)
    work["evaluation"] += unscored * config.evaluation.episodes * (2 if config.harness.held_out else 1)
    for number in range(1, config.rounds + 1):
        work["gate"] += 0 if is_done(graph.step("synthesis", number)) else seeds
        if not is_done(graph.step("train", number)):
            played = run.batch_count(number)
            work["rollout"] += (config.train.steps - played) * per_step
            work["update"] += (
                config.train.steps - played + played % config.train.checkpoint_steps
            ) * per_step
    return work
