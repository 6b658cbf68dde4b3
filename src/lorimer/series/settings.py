"""The config's sections for runs that nobody watches. docs/configuration.md explains each key."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from lorimer.section import Section, like

VariableName = Annotated[str, like(r"[A-Za-z_]\w*", "the name of an environment variable")]


class PromotionConfig(Section):
    targets: list[str] | None = None
    tolerance: float = Field(default=0, ge=0, lt=1)
    approval: bool = False


class LimitsConfig(Section):
    hours: PositiveFloat | None = None
    gpu_hours: PositiveFloat | None = None
    pods: PositiveInt | None = None


class RetentionConfig(Section):
    """How many of a series' newest runs keep each."""

    episodes: NonNegativeInt | None = None
    checkpoints: NonNegativeInt | None = None


class WebhookConfig(Section):
    url_env: VariableName = "LORIMER_WEBHOOK"
    details: bool = False
