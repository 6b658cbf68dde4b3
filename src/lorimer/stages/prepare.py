"""The prepare stage: tasks, base scores, an optional warm start, and first pass rates."""

from itertools import islice

from lorimer.curriculum.pass_rates import measure
from lorimer.rollout.teacher import Teacher
from lorimer.stages import outputs
from lorimer.stages.assignments import training_groups
from lorimer.stages.evaluate import score
from lorimer.stages.seed_tasks import split_tasks
from lorimer.stages.warm_start import warm_start
from lorimer.stages.workbench import Workbench


def prepare(bench: Workbench) -> None:
    graph, ledger = bench.run.graph, bench.run.ledger
    if bench.config.tracking.uri:
        _ = bench.tracker  # a server that does not answer should stop the run now
    teacher = bench.config.warm_start.teacher
    if teacher.url and graph.warm_start and not ledger.is_done(graph.warm_start):
        Teacher(teacher).check()
    ledger.once(graph.tasks, lambda: split_tasks(bench))
    score(bench, graph.checkpoints[0])
    if step := graph.warm_start:
        ledger.once(step, lambda: warm_start(bench, step))
        score(bench, graph.checkpoint_after(0))
    ledger.once(graph.probes, lambda: _probe(bench))


def _probe(bench: Workbench) -> None:
    run, attempts = bench.run, bench.config.curriculum.probes
    pool = run.pool(0) if attempts else []
    groups = list(islice(training_groups(run, pool, attempts, "probes"), len(pool)))
    policy = bench.policy(bench.weights_key(run.graph.checkpoint_after(0)))
    with bench.progress.phase("measuring pass rates", "probe", len(groups) * attempts) as advance:
        batch = bench.rollouts(policy).play(groups, advance)
    run.save(run.graph.probes / outputs.PASS_RATES, outputs.PassRates(tasks=measure(batch.episodes)))
