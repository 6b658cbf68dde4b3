"""Results with a known truth."""

import numpy as np
from scipy.special import expit

from lorimer.core.records.tasks import PoolTask
from lorimer.evaluation.batch_scores import BatchScores, EpisodeScore
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint


def chances(rng, tasks, offsets, spread=1.5):
    """By task and harness. Tasks differ widely, and each suits some harnesses better than others."""
    return expit(
        spread * rng.normal(size=(tasks, 1)) + 0.5 * rng.normal(size=(tasks, len(offsets))) + offsets
    )


def scored(rng, chance, harnesses, attempts=1, seen=(), is_attempted=True):
    passes = rng.random((*chance.shape, attempts)) < chance[:, :, None]
    episodes = [
        EpisodeScore(task=str(task), harness=harnesses[at], reward=passed)
        for task, at in np.argwhere(np.broadcast_to(is_attempted, chance.shape)).tolist()
        for passed in passes[task, at].tolist()
    ]
    tasks = [PoolTask(name=str(task), digest=str(task)) for task in range(len(chance))]
    return ScoredCheckpoint(
        checkpoint="base", scores=BatchScores(episodes=episodes), tasks=tasks, seen=list(seen)
    )
