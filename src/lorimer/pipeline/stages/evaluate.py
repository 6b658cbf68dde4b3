"""The evaluate stage: a checkpoint on held-out tasks, under seen and unseen harnesses."""

from typing import TYPE_CHECKING

from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.summary import split_seen_and_unseen
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.episodes.assignments import plan_evaluation_groups
from lorimer.runs import outputs
from lorimer.runs.graph import Checkpoint
from lorimer.store.ledger import WorkUnit

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler


def evaluate(context: RunContext, number: int) -> None:
    score(context, context.run.graph.checkpoint_after(number))


def score(context: RunContext, checkpoint: Checkpoint) -> None:
    def work() -> None:
        sit(
            context,
            checkpoint.name,
            context.engine.sampler(context.checkpoints.key(checkpoint)),
            checkpoint.scored_by,
        )

    if not context.run.ledger.is_done(checkpoint.scored_by):
        context.run.ledger.run_once(checkpoint.scored_by, work)
        context.mlflow.try_sync()


def sit(
    context: RunContext, name: str, sampler: "Sampler", step: WorkUnit, journal: object = None
) -> BatchScores:
    """`journal` tells its weights from any others that an earlier try of this step has played."""
    groups = plan_evaluation_groups(context.run)
    played = context.run.open_journal(step, journal or name)
    with context.progress.phase(f"evaluating {name}", "evaluation", played.count_missing(groups)) as advance:
        batch = context.rollouts(sampler).run(groups, advance, journal=played)
        context.run.save_batch(step / outputs.EPISODES, batch)
    sheet = BatchScores.from_batch(batch)
    results = [
        f"{sum(episode.passed for episode in own)} of {len(own)} under {side} harnesses"
        for side, own in split_seen_and_unseen(sheet.episodes, context.run.seen_harnesses).items()
    ]
    context.progress.say(f"{name}: passed {', '.join(results)}")
    if batch.dropped:
        context.progress.warn(f"{name}: {batch.loss_notice}")
    return sheet
