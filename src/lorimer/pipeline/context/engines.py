"""This module says what a stage may ask of its engine, and implements that for a model in this process.

model_servers.py has the other implementation. torch is imported only when a model is loaded, because
several stages never need it.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from lorimer.config.whole import Config
from lorimer.inference.weight_sync import WeightsRef
from lorimer.model.loading.source import locate_model
from lorimer.pipeline.context.checkpoints import BASE_KEY, Checkpoints
from lorimer.runs.run import Run

if TYPE_CHECKING:
    from lorimer.model.policy import Policy
    from lorimer.rollout.samplers import Sampler


class EngineProvider(Protocol):
    """An EngineProvider loads weights into an engine, and keeps them loaded from one stage to the next."""

    def sampler(self, key: str) -> "Sampler":
        """Load the run's weights that have this store key, and return a sampler of them."""

    def sampler_for(self, weights: WeightsRef) -> "Sampler":
        """Return a sampler of any weights that use this run's tokenizer, such as a series' champion."""

    def verify(self, key: str) -> None:
        """Raise Damaged if those weights, which have been evaluated, do not match their checksums."""

    def release(self) -> None:
        """Stop any model server that was started. A later call to `sampler` starts another."""

    def hand_over(self) -> None:
        """Do as `release` does, but on a cluster leave the servers running for the next stage's pod."""


class InProcessEngine:
    """An InProcessEngine holds the one copy of the model that this process both samples from and trains."""

    def __init__(self, run: Run, checkpoints: Checkpoints, base_policy: "Policy | None" = None) -> None:
        self._store = run.store
        self._config: Config = run.config
        self._checkpoints = checkpoints
        self._policy = base_policy
        # The store key of the weights in memory. It is None once training has changed them.
        self.loaded_key: str | None = BASE_KEY if base_policy else None

    def policy(self, key: str) -> "Policy":
        """Return the model with those weights, and load it only if they are not in memory already."""
        if self._policy is None or self.loaded_key != key:
            self._policy = None  # first, so that two models are never in memory
            self._policy = self._load(self._checkpoints.folder(key))
            self._store.release(key)
        self.loaded_key = key
        return self._policy

    def sampler(self, key: str) -> "Sampler":
        from lorimer.rollout.samplers import EmbeddedSampler

        return EmbeddedSampler(self.policy(key))

    def sampler_for(self, weights: WeightsRef) -> "Sampler":
        from lorimer.rollout.samplers import EmbeddedSampler

        self._policy = None
        return EmbeddedSampler(self._load(locate_model(str(weights.model), weights.revision)))

    def verify(self, key: str) -> None:
        # The weights may have been evaluated straight from memory, so nothing has read their files yet.
        self._checkpoints.folder(key)

    def release(self) -> None:
        pass

    def hand_over(self) -> None:
        pass

    def _load(self, folder: Path) -> "Policy":
        from lorimer.model.policy import Policy

        return Policy(folder, self._config.episode.context_tokens, self._config.train.precision)
