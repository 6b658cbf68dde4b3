"""This module runs the episodes of an evaluation. Every evaluation goes through `run_evaluation`.

Its callers differ only in which episodes they plan. A run's evaluate and judge stages spread a fixed
number of episodes over tasks and harnesses. `lorimer eval`, `lorimer compare` and `lorimer.evaluate` run
every task under every harness.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lorimer.core.progress import Progress
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.store.batches.index import BatchIndex

if TYPE_CHECKING:
    from lorimer.rollout.episode import Assignment
    from lorimer.rollout.journal import Journal
    from lorimer.rollout.rollouts import Rollouts


@dataclass(frozen=True)
class EvaluatedEpisodes:
    """Evaluated episodes are an evaluation's batch, which lies in its journal, and that batch's scores."""

    batch: BatchIndex
    scores: BatchScores


def run_evaluation(
    rollouts: "Rollouts",
    groups: Sequence[Sequence["Assignment"]],
    progress: Progress,
    journal: "Journal",
    checkpoint: str | None = None,
) -> EvaluatedEpisodes:
    """Run the planned episodes that the journal does not hold yet, and warn of any that had no fair chance.

    `checkpoint` is named in the messages, for a caller that evaluates several.
    """
    total = sum(len(group) for group in groups)
    label = f"evaluating {checkpoint}" if checkpoint else "evaluating"
    with progress.phase(label, "evaluation", journal.count_missing(groups)) as advance:
        batch = rollouts.run_into(journal, groups, advance)
    scores = BatchScores.from_batch(batch)

    prefix = f"{checkpoint}: " if checkpoint else ""
    if batch.dropped:
        progress.warn(f"{prefix}{batch.dropped_notice}")
    if batch.unseen_images_notice:
        progress.warn(f"{prefix}{batch.unseen_images_notice}")
    without_reply = sum(episode.turns == 0 for episode in scores.episodes)
    if without_reply:
        progress.warn(f"{prefix}{without_reply} of {total} episodes scored 0 with no room for a first reply")
    return EvaluatedEpisodes(batch, scores)
