"""The evaluate stage scores a checkpoint on the held-out tasks, under seen and unseen harnesses."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from lorimer.evaluation.batch_scores import BatchScores, EpisodeScore
from lorimer.evaluation.formatting import format_bracketed_parts, format_mean_reward
from lorimer.evaluation.rewards import PASS_RATE, choose_measure
from lorimer.evaluation.summary import split_seen_and_unseen
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.episodes.assignments import plan_evaluation_groups
from lorimer.pipeline.evaluator import run_evaluation
from lorimer.runs import outputs
from lorimer.runs.graph import Checkpoint
from lorimer.store.ledger import WorkUnit

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler


def evaluate(context: RunContext, number: int) -> None:
    """Score the checkpoint that a round ended with."""
    evaluate_checkpoint(context, context.run.graph.checkpoint_after(number))


def evaluate_checkpoint(context: RunContext, checkpoint: Checkpoint) -> None:
    """Score one of the run's own checkpoints, unless that has been done."""
    unit = checkpoint.scored_by
    if context.run.ledger.is_done(unit):
        return

    def work() -> None:
        sampler = context.engine.sampler(context.checkpoints.key(checkpoint))
        score_on_held_out_tasks(context, unit, checkpoint.name, sampler, weights_id=checkpoint.name)

    context.run.ledger.run_once(unit, work)
    context.mlflow.try_sync()


def score_on_held_out_tasks(
    context: RunContext, unit: WorkUnit, name: str, sampler: "Sampler", weights_id: object
) -> BatchScores:
    """Run the run's evaluation episodes with any model, and store them as outputs of `unit`.

    `weights_id` keys the journal, so that a retry does not reuse episodes that other weights sampled.
    """
    from lorimer.pipeline.workers.episodes import share_episodes

    run = context.run
    groups = plan_evaluation_groups(run)
    journal = run.open_journal(unit, weights_id)
    with share_episodes(context, sampler, run.load_split().held_out) as rollouts:
        episodes = run_evaluation(rollouts, groups, context.progress, journal, checkpoint=name)
    run.save_batch(unit / outputs.EPISODES, episodes.batch)

    sides = _describe_sides(episodes.scores.episodes, run.seen_harnesses, run.config.reward.may_be_shaped)
    context.progress.say(f"{name}: {sides}")
    return episodes.scores


def _describe_sides(episodes: Sequence[EpisodeScore], seen: Collection[str], may_be_shaped: bool) -> str:
    """Say how a checkpoint scored under seen harnesses and under unseen ones."""
    is_pass_rate = choose_measure(episodes, may_be_shaped) == PASS_RATE
    sides = []
    for side, members in split_seen_and_unseen(episodes, seen).items():
        passed = sum(episode.passed for episode in members)
        score = f"{passed} of {len(members)}" if is_pass_rate else format_mean_reward(members)
        sides.append(f"{score} under {side} harnesses{format_bracketed_parts(members)}")
    return f"{'passed' if is_pass_rate else 'mean reward'} {', '.join(sides)}"
