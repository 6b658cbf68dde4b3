"""Before the rounds: prepare has the tasks and base scores, and probe the first pass rates."""

from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.episodes.probing import probe_tasks
from lorimer.pipeline.stages.evaluate import score
from lorimer.pipeline.task_pool.seed_tasks import split_tasks
from lorimer.runs import outputs
from lorimer.runs.run import configured_tracking_uri


def prepare(context: RunContext) -> None:
    graph, ledger = context.run.graph, context.run.ledger
    if configured_tracking_uri(context.config):
        context.mlflow.check()
    teacher = context.config.warm_start.teacher
    if teacher.url and graph.warm_start and not ledger.is_done(graph.warm_start):
        from lorimer.rollout.demonstrations import Teacher

        Teacher(teacher).check()
    if context.config.writer.url and graph.rounds and not ledger.is_done(graph.tasks):
        from lorimer.synthesis.writers.model.backends import check_endpoint

        check_endpoint(context.config.writer, context.run.store)
    roster, turns = context.run.harnesses, context.config.episode.max_turns
    notice = roster.space.describe_inactive_levels([*roster.train, *roster.held_out], turns)
    if notice and not ledger.is_done(graph.tasks):
        context.progress.say(notice)
    ledger.run_once(graph.tasks, lambda: split_tasks(context))
    if graph.checkpoints[0].scored_by in graph.steps:
        score(context, graph.checkpoints[0])


def probe(context: RunContext) -> None:
    graph = context.run.graph
    if graph.warm_start:
        score(context, graph.checkpoint_after(0))
    context.run.ledger.run_once(graph.probes, lambda: _probe(context))


def _probe(context: RunContext) -> None:
    run, pool = context.run, context.run.pool(0)
    rates = probe_tasks(context, 0, pool, {}, len(pool))
    run.save(run.graph.probes / outputs.PASS_RATES, outputs.PassRates(tasks=rates))
