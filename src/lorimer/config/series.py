"""The config's sections for runs that nobody watches."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from lorimer.core.section import Section, VariableName


class PromotionConfig(Section):
    targets: list[str] | None = None
    """Harnesses of the run under which a champion must not get worse. Default: the black boxes."""
    tolerance: float = Field(default=0, ge=0, lt=1)
    """By how much a target's pass rate may fall; 0.01 is one point."""
    approval: bool = False
    """Wait for `lorimer series approve`."""


class LimitsConfig(Section):
    hours: PositiveFloat | None = None
    """Hours after which training ends."""
    gpu_hours: PositiveFloat | None = None
    """GPU-hours after which training ends."""
    pods: PositiveInt | None = None
    """The most pods at once."""


class RetentionConfig(Section):
    """How many of a series' newest runs keep each."""

    episodes: NonNegativeInt | None = None
    """How many of a series' newest runs keep their episodes. Default: all."""
    checkpoints: NonNegativeInt | None = None
    """How many of a series' newest runs keep their weights. Default: all."""


class WebhookConfig(Section):
    url_env: VariableName = "LORIMER_WEBHOOK"
    """The variable that holds its address."""
    details: bool = False
    """Send it the text of errors, which may quote tasks."""
