"""This module saves and loads a trainer's state: its float32 weights and AdamW's moments.

The tensors are stored unsharded, so a state loads on any number of ranks and at any ZeRO stage. They are
grouped into parts, which the ranks take turns to write and to read.
"""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import pad

from lorimer.core.errors import Damaged, InputError, LorimerError
from lorimer.core.records import Document
from lorimer.model.architecture import find_non_text_modules
from lorimer.model.loading.tensor_checks import check_shapes
from lorimer.model.loading.tensor_files import read_header, save_tensors
from lorimer.model.policy import Policy
from lorimer.store.base import Store
from lorimer.store.checksums import verify_checksums, write_checksums
from lorimer.store.documents import load, save
from lorimer.training.checkpoints import STATE_INDEX
from lorimer.training.checkpoints.model_files import check_finite
from lorimer.training.distributed.ranks import Ranks
from lorimer.training.distributed.zero import deepspeed, get_full_shape, set_parameter
from lorimer.training.trainer import Trainer

_TENSORS_FILE = "tensors.safetensors"
_WEIGHT = "weight"
_MOMENTS = ("exp_avg", "exp_avg_sq")
_ELEMENTS_PER_PART = 1 << 24
# The scorer's other parameters are those of a value head.
_POLICY_PREFIX = "model."


class StateIndex(Document):
    """A StateIndex names the parameters in each part of a state. It is written after all the parts."""

    optimizer_steps: int
    parts: list[list[str]]

    @property
    def moments(self) -> tuple[str, ...]:
        """The moments that the state holds. AdamW has none before its first step."""
        return _MOMENTS if self.optimizer_steps else ()


class TrainerState:
    """A TrainerState moves a trainer's state to and from a store. Every rank must make the same calls."""

    def __init__(self, trainer: Trainer, store: Store) -> None:
        self._trainer = trainer
        self._ranks = trainer.ranks
        self._store = store
        self._parameters = {
            name: parameter
            for name, parameter in trainer.scorer.named_parameters()
            if parameter.requires_grad
        }
        self._uploader = ThreadPoolExecutor(1, "checkpoint")
        self._upload: Future[None] | None = None

    def save(self, key: str, replaces: Sequence[str] = ()) -> None:
        """Write the state to this machine's disk, and start uploading it in the background.

        The states that it `replaces` are removed once all of the new one is in the store.
        """
        self.wait_for_upload()
        step_counts = [int(state["step"]) for state in self._trainer.optimizer.state.values() if state]
        index = StateIndex(optimizer_steps=max(step_counts, default=0), parts=self._plan_parts())
        if self._ranks.is_first:
            self._store.remove(key)
        self._ranks.barrier()

        with ExitStack() as uploads:
            for first_part in range(0, len(index.parts), self._ranks.size):
                tensors = self._gather_own_part(index, first_part)
                if tensors:
                    part_key = _part_key(key, first_part + self._ranks.rank)
                    folder = uploads.enter_context(self._store.new_folder(part_key))
                    save_tensors(tensors, folder / _TENSORS_FILE)
                    uploads.callback(write_checksums, folder)
                del tensors  # or they would stay while the next part is gathered
            self._upload = self._uploader.submit(self._finish_save, uploads.pop_all(), key, index, replaces)

    def wait_for_upload(self) -> None:
        """Return once this rank has uploaded the latest state, or raise the error that stopped it."""
        upload = self._upload
        self._upload = None
        if upload:
            upload.result()

    def load(self, key: str, with_optimizer: bool = True) -> None:
        """Load a state into a trainer that has not taken a step yet. It keeps its own learning rates.

        Without the optimizer, only the policy's weights are loaded, so the state may be another algorithm's.
        """
        index = self._drop_non_text_parameters(load(self._store, f"{key}/{STATE_INDEX}", StateIndex))
        expected_names = set(self._parameters)
        if not with_optimizer:
            parts = [[name for name in part if name.startswith(_POLICY_PREFIX)] for part in index.parts]
            index = StateIndex(optimizer_steps=0, parts=parts)
            expected_names = {name for name in expected_names if name.startswith(_POLICY_PREFIX)}
        if {name for part in index.parts for name in part} != expected_names:
            raise InputError(f"{self._store.locate(key)} is the state of another model")
        # This downloads the parts, on all ranks at once.
        for number in range(self._ranks.rank, len(index.parts), self._ranks.size):
            _check_part(
                self._store, _part_key(key, number), index.parts[number], index.moments, self._parameters
            )

        self._load_tensors(key, index, [_WEIGHT])
        # This also copies the float32 weights to those that the model computes with.
        self._trainer.take_empty_step()
        self._load_tensors(key, index, index.moments)
        for state in self._trainer.optimizer.state.values():
            state["step"].fill_(index.optimizer_steps)
        self._trainer.forget_image_features()
        self._store.release(key)

    def _plan_parts(self) -> list[list[str]]:
        parts: list[list[str]] = []
        elements = _ELEMENTS_PER_PART
        for name, parameter in self._parameters.items():
            if elements >= _ELEMENTS_PER_PART:
                parts.append([])
                elements = 0
            parts[-1].append(name)
            elements += get_full_shape(parameter).numel()
        return parts

    def _gather_own_part(self, index: StateIndex, first_part: int) -> dict[str, Tensor]:
        """Gather one part for each rank, and return this rank's. Then all ranks can write at once."""
        own_tensors = {}
        for writer, names in enumerate(index.parts[first_part : first_part + self._ranks.size]):
            for name, kind in product(names, [_WEIGHT, *index.moments]):
                tensor = self._gather_tensor(name, kind)
                if writer == self._ranks.rank:
                    own_tensors[f"{kind}.{name}"] = tensor.cpu()
        return own_tensors

    def _gather_tensor(self, name: str, kind: str) -> Tensor:
        parameter = self._parameters[name]
        if not self._trainer.zero.stage:
            value = self._find_unsharded(parameter, kind)
            if value is None:
                value = torch.zeros_like(parameter)
        elif kind == _WEIGHT:
            value = deepspeed.utils.safe_get_full_fp32_param(parameter)
        else:
            value = deepspeed.utils.safe_get_full_optimizer_state(parameter, kind)
        check_finite(name, value.detach())
        return value.detach().contiguous()

    def _find_unsharded(self, parameter: Tensor, kind: str) -> Tensor | None:
        """Return the weight or one of its moments. A parameter that has had no gradient has no moments."""
        if kind == _WEIGHT:
            return parameter
        moment: Tensor | None = self._trainer.optimizer.state[parameter].get(kind)
        return moment

    def _finish_save(self, uploads: ExitStack, key: str, index: StateIndex, replaces: Sequence[str]) -> None:
        try:
            uploads.close()
        except BaseException:
            self._ranks.all_in_background(False)
            raise
        if not self._ranks.all_in_background(True):
            raise LorimerError(f"another rank could not write its part of {self._store.locate(key)}")

        if self._ranks.is_first:
            save(self._store, f"{key}/{STATE_INDEX}", index)
            for older_key in replaces:
                # The index goes first, so that a half-removed state does not look complete.
                self._store.remove(f"{older_key}/{STATE_INDEX}")
                self._store.remove(older_key)

    def _drop_non_text_parameters(self, index: StateIndex) -> StateIndex:
        """Leave out Gemma 3's vision tower, which release 0.1.0 stored although no gradient reached it."""
        if self._trainer.settings.image_encoder:
            return index
        non_text = find_non_text_modules(self._trainer.policy.model)
        modules = self._trainer.scorer.named_modules()
        prefixes = tuple(f"{name}." for name, module in modules if module in non_text)
        parts = [[name for name in part if not name.startswith(prefixes)] for part in index.parts]
        return index.model_copy(update={"parts": parts})

    def _load_tensors(self, key: str, index: StateIndex, kinds: Sequence[str]) -> None:
        """Have one rank read each part, and broadcast its tensors to the others."""
        for number, names in enumerate(index.parts):
            reader = number % self._ranks.size
            is_reader = reader == self._ranks.rank
            saved = load_file(self._store.folder(_part_key(key, number)) / _TENSORS_FILE) if is_reader else {}
            for name, kind in product(names, kinds):
                parameter = self._parameters[name]
                value = saved[f"{kind}.{name}"] if is_reader else torch.empty(get_full_shape(parameter))
                self._set_tensor(parameter, kind, self._ranks.broadcast(value, reader))

    @torch.no_grad()
    def _set_tensor(self, parameter: Tensor, kind: str, value: Tensor) -> None:
        stage = self._trainer.zero.stage
        if not stage:
            target = self._find_unsharded(parameter, kind)
            if target is not None:
                target.copy_(value)
        elif stage == 3:
            # DeepSpeed's setter for full tensors fails on one that does not divide among the ranks.
            length = math.ceil(value.numel() / self._ranks.size)
            shard = value.flatten()[self._ranks.rank * length :][:length]
            shard = pad(shard, (0, length - len(shard)))
            if kind == _WEIGHT:
                deepspeed.utils.safe_set_local_fp32_param(parameter, shard)
            else:
                deepspeed.utils.safe_set_local_optimizer_state(parameter, shard, kind)
        elif kind == _WEIGHT:
            deepspeed.utils.safe_set_full_fp32_param(parameter, value)
        else:
            deepspeed.utils.safe_set_full_optimizer_state(parameter, value, kind)


def load_weights(policy: Policy, ranks: Ranks, store: Store, key: str) -> None:
    """Put a state's weights into a policy that has no trainer. Every rank must call this."""
    parameters = {
        _POLICY_PREFIX + name: parameter
        for name, parameter in policy.model.named_parameters()
        if parameter.requires_grad
    }
    index = load(store, f"{key}/{STATE_INDEX}", StateIndex)
    if not parameters.keys() <= {name for part in index.parts for name in part}:
        raise InputError(f"{store.locate(key)} is the state of another model")

    parts = [[name for name in part if name in parameters] for part in index.parts]
    for number, names in enumerate(parts):
        if number % ranks.size == 0 and number + ranks.rank < len(parts):
            # Each rank fetches one of the next parts, so that they download at once.
            own_number = number + ranks.rank
            _check_part(store, _part_key(key, own_number), parts[own_number], (), parameters)
        reader = number % ranks.size
        is_reader = reader == ranks.rank
        saved = load_file(store.folder(_part_key(key, number)) / _TENSORS_FILE) if is_reader else {}
        for name in names:
            parameter = parameters[name]
            value = saved[f"{_WEIGHT}.{name}"] if is_reader else torch.empty(get_full_shape(parameter))
            set_parameter(parameter, ranks.broadcast(value, reader))
        store.release(_part_key(key, number))


def _check_part(
    store: Store, part_key: str, names: list[str], moments: Sequence[str], parameters: Mapping[str, Tensor]
) -> None:
    """Fetch a part, and raise Damaged unless it has the weights and those moments of the named parameters."""
    location = store.locate(part_key)
    if not store.exists(f"{part_key}/{_TENSORS_FILE}"):
        raise Damaged(location, "it is missing")
    file = verify_checksums(store.folder(part_key), location) / _TENSORS_FILE

    expected = {
        f"{kind}.{name}": get_full_shape(parameters[name])
        for name, kind in product(names, [_WEIGHT, *moments])
    }
    try:
        stored = {name: tensor.shape for name, tensor in read_header(file).items() if name in expected}
        check_shapes("its tensors are not those of this model", stored, expected)
    except InputError as error:
        raise Damaged(location, str(error)) from error


def _part_key(state_key: str, number: int) -> str:
    return f"{state_key}/part-{number}"
