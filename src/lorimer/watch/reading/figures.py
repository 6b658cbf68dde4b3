"""This module reduces a batch, an update or an evaluation to the few figures that the page draws."""

import statistics
from typing import Any

from lorimer.core.records.episodes import is_flat
from lorimer.core.records.steps import StepMetrics
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.rewards import choose_measure, estimate_mean_reward, estimate_rewards
from lorimer.evaluation.summary import group_harnesses

# The figure for a part of the reward is named by this and the part's name.
PART_PREFIX = "part:"
_FIGURES_WITHOUT_TOKENS = ("skipped", "discarded", "seconds", "waiting_seconds", "sending_seconds")


def summarize_batch(scores: BatchScores) -> dict[str, float]:
    episodes = scores.episodes
    groups = [[episode.reward for episode in group] for group in scores.groups]
    figures = {
        "reward": statistics.fmean(episode.reward for episode in episodes),
        "episodes": len(episodes),
        "flat_rate": statistics.fmean(map(is_flat, groups)),
        "truncated_rate": scores.truncated_rate,
        "model_calls": statistics.fmean(episode.turns for episode in episodes),
        "output_tokens": statistics.fmean(episode.output_tokens for episode in episodes),
        "rollout_seconds": scores.seconds,
        "rollout_waiting_seconds": scores.waiting_seconds,
    }
    for name, part in estimate_rewards(episodes).parts.items():
        figures[PART_PREFIX + name] = part.value
    if scores.cache_hit_rate is not None:
        figures["cache_hit_rate"] = scores.cache_hit_rate
    return figures


def summarize_update(update: StepMetrics) -> dict[str, float]:
    values = update.model_dump(exclude={"format", "history"}, exclude_none=True)
    if not update.tokens_computed:  # Every group was flat. An entropy of 0 would look like a collapse.
        values = {name: values[name] for name in _FIGURES_WITHOUT_TOKENS}
    return {name: float(value) for name, value in values.items()}


def summarize_evaluation(scores: BatchScores, seen_harnesses: list[str]) -> dict[str, Any]:
    """Return the score under each group of harnesses that the report tells apart, and the parts' means."""
    by_group = {}
    for title, harnesses in group_harnesses({one.harness for one in scores.episodes}, seen_harnesses).items():
        by_group[title] = estimate_mean_reward(scores.for_harnesses(harnesses).episodes).model_dump()
    return {
        "measure": choose_measure(scores.episodes),
        "episodes": len(scores.episodes),
        "truncated_rate": scores.truncated_rate,
        "scores": by_group,
        "parts": {name: part.value for name, part in estimate_rewards(scores.episodes).parts.items()},
    }
