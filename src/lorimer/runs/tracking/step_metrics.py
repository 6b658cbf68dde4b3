"""This module builds a training step's metrics, and tells whether those in MLflow are outdated."""

import math
import statistics
from collections.abc import Mapping

from lorimer.core.records.steps import StepMetrics
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.summary import part_metrics
from lorimer.runs.tracking.client import to_metric_name

# A step that is replayed from the same batch and the same weights repeats these, up to a GPU's rounding.
_TOLERANCES = {
    "train/reward": 0.0,
    "train/rollout_seconds": 0.0,
    "train/discarded": 0.0,
    "train/skipped": 0.0,
    "train/gradient_norm": 0.02,
}
COMPARED_METRICS = (*_TOLERANCES, "train/loss", "train/seconds")
# A step that trained on no token has stored 0 for these, which would look like a collapse in a chart.
_FIGURES_OF_TOKENS = {
    "entropy",
    "kl",
    "value_loss",
    "logprob_gap",
    "clip_rate",
    "capped_rate",
    "replayed_rate",
}


def build_step_metrics(batch: BatchScores, update: StepMetrics) -> dict[str, float]:
    """Return the metrics of a step's batch and of its update, by their names in MLflow."""
    # A model call either extends an earlier call's tokens, or opens a new branch of the token tree.
    opening_calls = sum(episode.branches for episode in batch.episodes)
    unmeasured = set() if update.tokens_computed else _FIGURES_OF_TOKENS
    metrics = {
        "reward": statistics.fmean(episode.reward for episode in batch.episodes),
        "rollout_seconds": batch.seconds,
        "rollout_waiting_seconds": batch.waiting_seconds,
        "episode_sampling_seconds": batch.sampling_seconds,
        "episode_sandbox_seconds": batch.sandbox_seconds,
        "dropped": len(batch.lost),
        "caught": batch.caught,
        "truncated_rate": batch.truncated_rate,
        "calls_extending": sum(episode.turns for episode in batch.episodes) - opening_calls,
        "calls_opening": opening_calls,
        **update.model_dump(exclude={"format", "history", *unmeasured}, exclude_none=True),
    }
    if batch.cache_hit_rate is not None:
        metrics["cache_hit_rate"] = batch.cache_hit_rate
    metrics |= build_part_metrics(batch)
    return {f"train/{name}": float(value) for name, value in metrics.items()}


def build_part_metrics(batch: BatchScores) -> dict[str, float]:
    return {f"parts/{to_metric_name(name)}": mean for name, mean in part_metrics(batch.episodes).items()}


def metrics_differ(logged: Mapping[str, float], stored: Mapping[str, float], count_replays: bool) -> bool:
    """Tell whether a step's logged metrics differ from its stored ones.

    A replayed step has new timings, which count only with `count_replays`. Otherwise it takes another batch,
    or another outcome of the update.
    """
    tolerances = dict.fromkeys(COMPARED_METRICS, 0.0) if count_replays else _TOLERANCES
    return any(
        not math.isclose(logged[name], stored[name], rel_tol=tolerance + 1e-6)
        for name, tolerance in tolerances.items()
        if name in logged and math.isfinite(stored[name])
    )
