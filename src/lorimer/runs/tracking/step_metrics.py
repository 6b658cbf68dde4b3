"""The metrics of a training step, and whether those that MLflow has are still the step's."""

import math
import statistics
from collections.abc import Mapping

from lorimer.core.records import StepMetrics
from lorimer.evaluation.batch_scores import BatchScores

# A step that is replayed from the same batch and the same weights repeats these, up to a GPU's rounding.
_TOLERANCES = {
    "train/reward": 0.0,
    "train/rollout_seconds": 0.0,
    "train/discarded": 0.0,
    "train/skipped": 0.0,
    "train/gradient_norm": 0.02,
}
COMPARED = (*_TOLERANCES, "train/loss", "train/seconds")


def step_metrics(batch: BatchScores, update: StepMetrics) -> dict[str, float]:
    opened = sum(episode.branches for episode in batch.episodes)
    metrics = {
        "reward": statistics.fmean(episode.reward for episode in batch.episodes),
        "rollout_seconds": batch.seconds,
        "rollout_waiting_seconds": batch.waiting_seconds,
        "episode_sampling_seconds": batch.sampling_seconds,
        "episode_sandbox_seconds": batch.sandbox_seconds,
        "dropped": len(batch.lost),
        "caught": batch.caught,
        "truncated_rate": batch.truncated_rate,
        "calls_extending": sum(episode.turns for episode in batch.episodes) - opened,
        "calls_opening": opened,
        **update.model_dump(exclude={"format", "history"}),
    }
    return {f"train/{name}": float(value) for name, value in metrics.items()}


def differ(logged: Mapping[str, float], stored: Mapping[str, float], count_replays: bool) -> bool:
    """Without `count_replays`, only another batch or another outcome of the update is a difference."""
    tolerances = dict.fromkeys(COMPARED, 0.0) if count_replays else _TOLERANCES
    return any(
        not math.isclose(logged[name], stored[name], rel_tol=tolerance + 1e-6)
        for name, tolerance in tolerances.items()
        if name in logged and math.isfinite(stored[name])
    )
