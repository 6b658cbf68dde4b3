"""What a stage can ask of its trainer. Every rank is asked the same, and they meet the stage in the store."""

import random
import tempfile
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.core.errors import InfrastructureError
from lorimer.core.records import Batch, Episode, StepMetrics
from lorimer.inference.weight_sync import WeightsRef, WeightSyncClient
from lorimer.model.loading.layout import ModelLayout
from lorimer.model.policy import Policy
from lorimer.store.checksums import write_checksums
from lorimer.store.documents import load
from lorimer.store.locations import open_store
from lorimer.training.brief import Brief
from lorimer.training.checkpoints.model_files import published_tensors, write_model
from lorimer.training.checkpoints.state import State
from lorimer.training.distributed.ranks import Ranks
from lorimer.training.distributed.zero import sharding_on_load, whole
from lorimer.training.trainer import Trainer

if TYPE_CHECKING:
    from lorimer.training.distributed.nccl import NcclSender


class Worker:
    """Arguments are plain JSON values. The brief's models are folders. `policy` saves loading one."""

    def __init__(self, brief: Brief, ranks: Ranks | None = None, policy: Policy | None = None) -> None:
        ranks, settings = ranks or Ranks(), brief.settings
        self._brief, self._store, self._is_first = brief, open_store(brief.store), ranks.rank == 0

        def loaded(folder: str) -> Policy:
            layout = ModelLayout(Path(folder))
            layout.check_trainable()
            with sharding_on_load(settings):
                return Policy(layout.folder, brief.context_tokens, settings.precision, layout)

        if policy:
            policy.layout.check_trainable()
        self.policy = policy or loaded(brief.model)
        self._trainer = Trainer(
            self.policy, settings, ranks, loaded(brief.reference) if brief.reference else None
        )
        self._state = State(self._trainer, self._store)
        self._demonstrations: list[Episode] = []
        self._sender: NcclSender | None = None

    def describe(self) -> str:
        trainer = self._trainer
        parts = [str(self.policy.dtype).removeprefix("torch."), f"on {self.policy.device.type}"]
        parts += [f"with ZeRO-{trainer.backend.stage}"] if trainer.backend.stage else []
        parts += [f"over {trainer.ranks.size} ranks"] if trainer.ranks.size > 1 else []
        chains = f", on plain chains because {why}" if (why := self.policy.no_tree_reason) else ""
        return f"{trainer.algorithm.upper()} in {' '.join(parts)}{chains}"

    def is_plain(self) -> bool:
        """Whether its model is fit to be used again as it is, once it has closed."""
        trainer = self._trainer
        checkpoints = self._brief.settings.uses_activation_checkpointing(trainer.policy.device.type == "cuda")
        return not (trainer.backend.stage or trainer.adapter or checkpoints)

    def reinforce(self, batch: str, version: int, shuffle_seed: int | None) -> StepMetrics:
        shuffle = None if shuffle_seed is None else random.Random(shuffle_seed)
        if not (played := load(self._store, batch, Batch)).groups:
            return StepMetrics(discarded=True)
        return self._trainer.reinforce(played, self._brief.temperature, version, shuffle)

    def imitate(self, batch: str, start: int, stop: int) -> StepMetrics:
        if not start:
            self._demonstrations = load(self._store, batch, Batch).episodes
        return self._trainer.imitate(self._demonstrations[start:stop])

    def save_state(self, key: str, older: list[str]) -> None:
        self._state.save(key, older)

    def load_state(self, key: str) -> None:
        self._state.load(key)

    def save_model(self, key: str) -> None:
        if not self._is_first:
            deque(published_tensors(self.policy), 0)
            return
        with self._store.new_folder(key) as folder:
            deque(write_model(self.policy, folder), 0)
            write_checksums(folder)

    def save_adapter(self, key: str) -> None:
        from lorimer.model.adapters import extract_adapter, save_adapter

        if not self._trainer.adapter:
            return
        adapter = extract_adapter(self.policy.model, whole)
        if self._is_first:
            origin = self._brief.origin or WeightsRef(model=self._brief.model)
            with self._store.new_folder(key) as folder:
                save_adapter(adapter, self.policy.layout, folder, str(origin.model), origin.revision)
                write_checksums(folder)

    def send_model(self, url: str, key: str | None, version: int, is_vllm: bool) -> str | None:
        """Straight to the model servers: from GPU to GPU if it can be, and else as files.

        Gives why they did not take the files, which is no reason for the trainer to end.
        """
        control = WeightSyncClient(url, key)
        if is_vllm and self.policy.device.type == "cuda":
            from lorimer.training.distributed.nccl import NcclSender

            if self._sender is None or self._sender.control != control:
                self._sender = NcclSender(self.policy, control, self._trainer.ranks.rank)
            self._sender.send(version)
        elif not self._is_first:
            deque(published_tensors(self.policy), 0)
        else:
            with tempfile.TemporaryDirectory(prefix="lorimer-") as folder:
                files = write_model(self.policy, Path(folder))
                try:
                    for file in files:
                        if file.parent == Path(folder):  # a server needs no further chat templates
                            control.send(file)
                        file.unlink()
                    control.load(WeightsRef(model=None, version=version))
                except InfrastructureError as error:
                    deque(map(Path.unlink, files), 0)  # the other ranks go through them all
                    return str(error)
        return None

    def wait(self) -> None:
        """Until the last state is in the store."""
        self._state.wait()

    def close(self) -> None:
        try:
            self._state.wait()
        finally:
            self._trainer.close()
