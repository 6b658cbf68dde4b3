"""The probe stage measures each seed task's pass rate, which the first round's curriculum needs.

It first evaluates the warm start, if there is one, because that is the model that the probes use.
"""

from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.episodes.probing import probe_tasks, select_tasks_to_probe
from lorimer.pipeline.stages.evaluate import evaluate_checkpoint
from lorimer.runs import outputs


def probe(context: RunContext) -> None:
    graph = context.run.graph
    if graph.warm_start:
        evaluate_checkpoint(context, graph.checkpoint_after(0))
    context.run.ledger.run_once(graph.probes, lambda: _probe_seed_tasks(context))


def _probe_seed_tasks(context: RunContext) -> None:
    run = context.run
    pool = select_tasks_to_probe(run)
    is_left_out = len(pool) < len(run.load_pool(0))
    if is_left_out and context.config.curriculum.probes:
        context.progress.say(
            "the rows are not probed, because they are more than a round trains on; "
            "training measures their pass rates, and setting curriculum.probes probes them all"
        )
    inherited_rates = run.load_inheritance().pass_rates
    new_task_count = sum(entry.name not in inherited_rates for entry in pool)
    rates = probe_tasks(context, 0, pool, inherited_rates, new_task_count)
    run.save(run.graph.probes / outputs.PASS_RATES, outputs.PassRates(tasks=rates))
