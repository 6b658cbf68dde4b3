"""The evaluate stage: a checkpoint on held-out tasks, under seen and unseen harnesses."""

from typing import TYPE_CHECKING

from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.summary import split_seen_and_unseen
from lorimer.pipeline.assignments import evaluation_groups
from lorimer.pipeline.workbench import Workbench
from lorimer.runs import outputs
from lorimer.runs.graph import Checkpoint
from lorimer.store.ledger import WorkUnit

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler


def evaluate(bench: Workbench, number: int) -> None:
    score(bench, bench.run.graph.checkpoint_after(number))


def score(bench: Workbench, checkpoint: Checkpoint) -> None:
    def work() -> None:
        sit(bench, checkpoint.name, bench.sampler(bench.weights_key(checkpoint)), checkpoint.scored_by)

    if not bench.run.ledger.is_done(checkpoint.scored_by):
        bench.run.ledger.run_once(checkpoint.scored_by, work)
        bench.mlflow.try_to_catch_up()


def sit(
    bench: Workbench, name: str, sampler: "Sampler", step: WorkUnit, journal: object = None
) -> BatchScores:
    """`journal` tells its weights from any others that an earlier try of this step has played."""
    groups = evaluation_groups(bench.run)
    played = bench.run.journal(step, journal or name)
    with bench.progress.phase(f"evaluating {name}", "evaluation", played.count_missing(groups)) as advance:
        batch = bench.rollouts(sampler).run(groups, advance, journal=played)
        bench.run.save_batch(step / outputs.EPISODES, batch)
    sheet = BatchScores.from_batch(batch)
    results = [
        f"{sum(episode.passed for episode in own)} of {len(own)} under {side} harnesses"
        for side, own in split_seen_and_unseen(sheet.episodes, bench.run.seen_harnesses).items()
    ]
    bench.progress.say(f"{name}: passed {', '.join(results)}")
    if batch.dropped:
        bench.progress.warn(f"{name}: {batch.loss_notice}")
    return sheet
