"""This module defines what a run records of each training step."""

from lorimer.core.records import Document


class StepMetrics(Document):
    """StepMetrics describes the training on one batch. docs/reference/training.md explains each figure."""

    loss: float = 0.0
    logprob_gap: float = 0.0
    mismatch: float | None = None  # None if no token was sampled with the trainer's current weights
    weight_gap: float | None = None  # None if no weights were checked before this step
    update_confirmed: bool | None = None  # None if no update was checked before this step
    entropy: float = 0.0
    clip_rate: float = 0.0
    capped_rate: float = 0.0
    replayed_rate: float = 0.0
    kl: float = 0.0
    value_loss: float = 0.0
    gradient_norm: float = 0.0
    staleness: float = 0.0
    stale_tokens: int = 0
    tokens_computed: int = 0
    tokens_unpacked: int = 0
    flat_groups: int = 0
    skipped: bool = False
    discarded: bool = False
    history: int = 0  # a hash of the steps that led up to this one
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    sending_seconds: float = 0.0
