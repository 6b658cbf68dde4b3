"""Before the rounds: prepare has the tasks and base scores, and probe the first pass rates."""

from lorimer.pipeline.probing import probe_tasks
from lorimer.pipeline.stages.evaluate import score
from lorimer.pipeline.task_pool.seed_tasks import split_tasks
from lorimer.pipeline.workbench import Workbench
from lorimer.runs import outputs
from lorimer.runs.run import named_tracking_uri


def prepare(bench: Workbench) -> None:
    graph, ledger = bench.run.graph, bench.run.ledger
    if named_tracking_uri(bench.config):
        bench.mlflow.check()
    teacher = bench.config.warm_start.teacher
    if teacher.url and graph.warm_start and not ledger.is_done(graph.warm_start):
        from lorimer.rollout.demonstrations import Teacher

        Teacher(teacher).check()
    if bench.config.writer.url and graph.rounds and not ledger.is_done(graph.tasks):
        from lorimer.synthesis.model.sources import check_endpoint

        check_endpoint(bench.config.writer, bench.run.store)
    roster, turns = bench.run.harnesses, bench.config.episode.max_turns
    notice = roster.space.dormancy_notice([*roster.train, *roster.held_out], turns)
    if notice and not ledger.is_done(graph.tasks):
        bench.progress.say(notice)
    ledger.run_once(graph.tasks, lambda: split_tasks(bench))
    if graph.checkpoints[0].scored_by in graph.steps:
        score(bench, graph.checkpoints[0])


def probe(bench: Workbench) -> None:
    graph = bench.run.graph
    if graph.warm_start:
        score(bench, graph.checkpoint_after(0))
    bench.run.ledger.run_once(graph.probes, lambda: _probe(bench))


def _probe(bench: Workbench) -> None:
    run, pool = bench.run, bench.run.pool(0)
    rates = probe_tasks(bench, 0, pool, {}, len(pool))
    run.save(run.graph.probes / outputs.PASS_RATES, outputs.PassRates(tasks=rates))
