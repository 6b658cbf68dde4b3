"""The whole pipeline in this process, with the model kept loaded."""

from collections import Counter

from lorimer.config import BUILTIN
from lorimer.progress import Work
from lorimer.report.page import write_report
from lorimer.stages.assignments import evaluated_sides
from lorimer.stages.curriculum import curriculum
from lorimer.stages.evaluate import evaluate
from lorimer.stages.judge import judge
from lorimer.stages.local_round import rollout_and_train
from lorimer.stages.prepare import prepare, probe
from lorimer.stages.publish import publish
from lorimer.stages.run import Run
from lorimer.stages.synthesis import synthesis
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
        if number <= bench.run.graph.rounds:  # a limit may lower that
            bench.progress.expect(_work_left(bench.run))
            curriculum(bench, number)
        if number > bench.run.graph.rounds:
            break
        synthesis(bench, number)
        if goal == "train":
            rollout_and_train(bench, number)
            evaluate(bench, number)
            if number < bench.run.graph.rounds:
                write_report(bench.run)
    judge(bench)
    publish(bench)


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
            relearnt = played % config.train.checkpoint_steps
            # Beside a server, updates are counted in the time that rollouts take.
            work["update"] += (
                0 if config.needs_server else (config.train.steps - played + relearnt) * per_step
            )
    return work
