"""This module defines the config's [writer] section, and the other settings that rewriting needs."""

from dataclasses import dataclass
from typing import Self

from pydantic import model_validator

from lorimer.core.section import Count, TokenCount
from lorimer.curriculum.settings import CurriculumConfig
from lorimer.gateway.settings import EpisodeConfig, MeteredEndpointConfig
from lorimer.tasks.builtin.settings import BuiltinConfig


class WriterConfig(MeteredEndpointConfig):
    """These settings name the model that rewrites tasks. Without one, the model-free writer is used."""

    policy: bool = False
    """If true, the model in training writes the rewrites, within `episode.context_tokens`."""
    max_tokens: TokenCount = 8192
    """A reply may have at most this many tokens."""
    attempts: Count = 3
    """The model may reply this many times for one rewrite, repairs included."""

    @property
    def is_model(self) -> bool:
        """Whether a language model writes the rewrites."""
        return bool(self.url or self.policy)

    @model_validator(mode="after")
    def _check_one_model(self) -> Self:
        if self.url and self.policy:
            raise ValueError("the writer is either the policy or the model at url, so set only one of them")
        return self


@dataclass(frozen=True)
class SynthesisSettings:
    """These are all the settings that decide how tasks are rewritten."""

    writer: WriterConfig
    curriculum: CurriculumConfig
    builtin: BuiltinConfig
    episode: EpisodeConfig
    seed: int
    model: str  # the policy's name, which is part of the key of a stored call when the policy writes
    builds_for_writer: bool  # whether a cluster may build an image from commands that a model wrote
