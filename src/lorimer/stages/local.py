"""The whole pipeline in this process, with the model kept loaded."""

from collections import Counter

from lorimer.config import BUILTIN
from lorimer.progress import Work
from lorimer.report.page import write_report
from lorimer.stages.assignments import evaluated_sides
from lorimer.stages.curriculum import curriculum
from lorimer.stages.evaluate import evaluate
from lorimer.stages.prepare import prepare, probe
from lorimer.stages.publish import publish
from lorimer.stages.rollout import finish_rollout, play_share
from lorimer.stages.run import Run
from lorimer.stages.synthesis import synthesis
from lorimer.stages.train import Learner
from lorimer.stages.warm_start import warm_start
from lorimer.stages.workbench import Workbench


def run_pipeline(bench: Workbench) -> None:
    bench.progress.expect(_work_left(bench.run))
    prepare(bench)
    goal = bench.run.file.goal
    if goal == "train":
        warm_start(bench)
    if goal != "evaluate":
        probe(bench)
    for number in range(1, bench.run.graph.rounds + 1):
        bench.progress.expect(_work_left(bench.run))
        curriculum(bench, number)
        synthesis(bench, number)
        if goal == "train":
            _rollout_and_train(bench, number)
            evaluate(bench, number)
            if number < bench.run.graph.rounds:
                write_report(bench.run)
    publish(bench)


def _rollout_and_train(bench: Workbench, number: int) -> None:
    """They take turns on one copy of the model, so weights pass through the store only for a server."""
    from lorimer.rollout.samplers import InProcess

    run, settings = bench.run, bench.config.train
    steps = [run.graph.step("rollout", number), run.graph.step("train", number)]
    if all(map(run.ledger.is_done, steps)):
        return
    for step in steps:
        run.ledger.begin(step)
    learner = Learner(bench, number)
    for at in range(learner.steps_done + 1, bench.config.train.steps + 1):
        for ahead in range(run.batch_count(number) + 1, min(at + settings.max_staleness, settings.steps) + 1):
            if bench.is_served:
                sampler = bench.sampler(learner.share_weights(is_wanted=True))
            else:
                sampler = InProcess(learner.policy)
            run.save_batch(run.batch_key(number, ahead), play_share(bench, number, ahead, sampler))
        learner.learn()
    finish_rollout(bench, number)
    learner.finish()


def _work_left(run: Run) -> Counter[Work]:
    config, graph, is_done = run.config, run.graph, run.ledger.is_done
    seeds = len(run.pool(0)) if is_done(graph.tasks) else config.builtin.count
    per_step = config.train.tasks_per_step * config.train.group_size
    work: Counter[Work] = Counter()
    if not is_done(graph.tasks) and config.tasks == BUILTIN and not run.file.earlier:
        work["gate"] += seeds + config.builtin.held_out
    if graph.warm_start and not is_done(graph.warm_start):
        work["imitation"] += config.warm_start.demonstrations
    if graph.rounds and not is_done(graph.probes):
        work["probe"] += seeds * config.curriculum.probes
    unscored = sum(one.scored_by in graph.steps and not is_done(one.scored_by) for one in graph.checkpoints)
    work["evaluation"] += unscored * config.evaluation.episodes * len(evaluated_sides(run))
    for number in range(1, graph.rounds + 1):
        if not is_done(graph.step("synthesis", number)):
            work.update({"gate": seeds // 2, "probe": seeds // 2 * config.curriculum.probes})
        if run.file.goal == "train" and not is_done(graph.step("train", number)):
            played = run.batch_count(number)
            work["rollout"] += (config.train.steps - played) * per_step
            work["update"] += (
                config.train.steps - played + played % config.train.checkpoint_steps
            ) * per_step
    return work
