"""This module defines the config's sections for unattended runs."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from lorimer.core.section import Section, VariableName


class PromotionConfig(Section):
    """These settings decide when a series' new model becomes its champion."""

    targets: list[str] | None = None
    """A new champion must not be worse under any of these harnesses of the run. Default: its black-box
    harnesses."""
    tolerance: float = Field(default=0, ge=0)
    """A target's pass rate, or its mean reward, may fall by this much; 0.01 is one point of a pass rate."""
    approval: bool = False
    """A better model waits for `lorimer series approve` before it is promoted."""


class LimitsConfig(Section):
    """These settings limit what one run may use."""

    hours: PositiveFloat | None = None
    """Training ends after this many hours."""
    gpu_hours: PositiveFloat | None = None
    """Training ends after this many GPU-hours."""
    pods: PositiveInt | None = None
    """The run has at most this many pods at once."""


class RetentionConfig(Section):
    """These settings prune a series' older runs."""

    episodes: NonNegativeInt | None = None
    """This many of a series' newest runs keep their episodes. Default: all."""
    checkpoints: NonNegativeInt | None = None
    """This many of a series' newest runs keep their weights. Default: all."""


class WebhookConfig(Section):
    """These settings control the messages that a run posts to a webhook."""

    url_env: VariableName = "LORIMER_WEBHOOK"
    """This environment variable holds the webhook's URL."""
    details: bool = False
    """Messages include the text of errors, which may quote tasks."""
