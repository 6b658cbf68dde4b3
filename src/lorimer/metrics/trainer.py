"""This module holds the metrics of training steps. The process of rank 0 has them."""

from collections.abc import Sequence
from statistics import fmean

from prometheus_client import Counter

from lorimer.core.records.steps import StepMetrics
from lorimer.metrics.registry import REGISTRY, LatestValues

_LAST_STEP = LatestValues(
    "lorimer_trainer",
    {
        "round": "The round of the last step.",
        "step": "The number of the last step, counted over all rounds.",
        "reward": "The mean reward of the last step's batch.",
        "loss": "The loss of the last step that trained on any token.",
        "gradient_norm": "The norm of that step's gradient.",
        "entropy": "The mean entropy of that step's sampled tokens.",
        "tokens_per_second": "The tokens that that step computed, for each second of its update.",
    },
)
_STEPS = Counter("lorimer_trainer_steps", "The steps that have ended.", ["outcome"], registry=REGISTRY)
_TOKENS = Counter("lorimer_trainer_tokens", "The tokens that the trainer has computed.", registry=REGISTRY)
_SECONDS = Counter(
    "lorimer_trainer_seconds",
    "The time spent on updates, on waiting for batches and on sending weights.",
    ["activity"],
    registry=REGISTRY,
)


def record_step(round_number: int, step: int, rewards: Sequence[float], update: StepMetrics) -> None:
    _LAST_STEP.set(round=round_number, step=step)
    if rewards:
        _LAST_STEP.set(reward=fmean(rewards))
    if update.tokens_computed and update.seconds:  # or else the step has stored 0 for these
        _LAST_STEP.set(
            loss=update.loss,
            gradient_norm=update.gradient_norm,
            entropy=update.entropy,
            tokens_per_second=update.tokens_computed / update.seconds,
        )

    is_taken = not update.discarded and not update.skipped
    _STEPS.labels("taken").inc(is_taken)
    _STEPS.labels("skipped").inc(update.skipped)
    _STEPS.labels("discarded").inc(update.discarded)
    _TOKENS.inc(update.tokens_computed)
    _SECONDS.labels("update").inc(update.seconds)
    _SECONDS.labels("waiting").inc(max(update.waiting_seconds, 0))
    _SECONDS.labels("sending").inc(update.sending_seconds)
