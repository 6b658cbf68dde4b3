"""This module finds a run's model weights, given their key in the store."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.core.errors import InputError
from lorimer.inference.weight_sync import WeightsRef
from lorimer.model.loading.source import fingerprint, locate_model
from lorimer.model.rope_scaling import RopeScaling, choose_rope_scaling
from lorimer.runs import outputs
from lorimer.runs.graph import Checkpoint
from lorimer.runs.run import Run
from lorimer.store.checksums import verify_checksums
from lorimer.store.locations import make_absolute

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler

# The base model is not copied into the run, so this stands in for its key.
BASE_KEY = "base"


class Checkpoints:
    """A Checkpoints object says where each of a run's models is, for this machine and for others."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def key(self, checkpoint: Checkpoint) -> str:
        """Return the store key of a checkpoint's weights, which the other methods take."""
        return checkpoint.made_by / outputs.MODEL if checkpoint.made_by else BASE_KEY

    @property
    def reference_key(self) -> str:
        """The key of the model that RL began from: the KL term's reference, and a LoRA adapter's base."""
        return self._run.find_reference_key() or BASE_KEY

    def location(self, key: str) -> str:
        """Return the path, URI or Hugging Face name at which another process finds those weights."""
        return self._run.base_model if key == BASE_KEY else make_absolute(self._run.store.locate(key))

    def weights(self, key: str) -> WeightsRef:
        """Return what a model server must be told to load those weights."""
        revision = self._run.file.model_revision if key == BASE_KEY else None
        return WeightsRef(model=self.location(key), revision=revision)

    def folder(self, key: str) -> Path:
        """Return a local folder with those weights, after checking that they have not changed."""
        run = self._run
        if key != BASE_KEY:
            return verify_checksums(run.store.folder(key), run.store.locate(key))

        folder = locate_model(run.base_model, run.file.model_revision)
        if not run.file.model_revision and fingerprint(folder) != run.file.model_fingerprint:
            raise InputError(f"{run.base_model} no longer holds the weights that this run started from")
        return folder

    @property
    def base_files(self) -> Path:
        """The base model's folder, which may lack the weights."""
        return locate_model(self._run.base_model, self._run.file.model_revision, weights=False)

    @property
    def rope_scaling(self) -> RopeScaling | None:
        """The scaling that the run adds to its base model, to have its context."""
        from lorimer.model.tokenizer import load_model_config

        return choose_rope_scaling(
            load_model_config(self.base_files), self._run.config.episode.context_tokens
        )

    @cached_property
    def tokenizer(self) -> "Sampler":
        """A sampler that has the run's tokenizer and chat template, but no model."""
        from lorimer.rollout.samplers import TokenizerOnlySampler

        return TokenizerOnlySampler(self.base_files)
