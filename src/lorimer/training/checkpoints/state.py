"""All that a trainer needs to go on exactly: float32 weights and AdamW's moments, as whole tensors.

So it opens on any number of ranks, at any ZeRO stage. Ranks take turns to write and read its parts.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import pad

from lorimer.core.errors import Damaged, InputError, LorimerError, NonRetryableError
from lorimer.core.records import Document
from lorimer.model.architecture import modules_for_other_media
from lorimer.model.loading.tensor_checks import check_shapes
from lorimer.model.loading.tensor_files import read_header, save_tensors
from lorimer.store.base import Store
from lorimer.store.checksums import verify_checksums, write_checksums
from lorimer.store.documents import load, save
from lorimer.training.brief import STATE_INDEX
from lorimer.training.distributed.zero import deepspeed, shape_of
from lorimer.training.trainer import Trainer

_FILE = "tensors.safetensors"
_WEIGHT, _MOMENTS = "weight", ("exp_avg", "exp_avg_sq")
_PART_ELEMENTS = 1 << 24


class StateIndex(Document):
    """Written last. `parts` name the parameters in each."""

    optimizer_steps: int
    parts: list[list[str]]


class State:
    def __init__(self, trainer: Trainer, store: Store) -> None:
        self._trainer, self._ranks, self._store = trainer, trainer.ranks, store
        self._parameters = {name: one for name, one in trainer.scorer.named_parameters() if one.requires_grad}
        self._uploader = ThreadPoolExecutor(1, "checkpoint")
        self._upload: Future[None] | None = None

    def save(self, key: str, older: Sequence[str] = ()) -> None:
        """Returns once it is on this machine's disk. When all of it is in the store, `older` keys go."""
        self.wait()
        steps = max((int(own["step"]) for own in self._trainer.optimizer.state.values() if own), default=0)
        index = StateIndex(optimizer_steps=steps, parts=list(self._parts()))
        if self._ranks.rank == 0:
            self._store.remove(key)
        self._ranks.barrier()
        with ExitStack() as folders:
            kinds, size = (_WEIGHT, *(_MOMENTS if steps else ())), self._ranks.size
            for first in range(0, len(index.parts), size):
                own = {}
                for rank, names in enumerate(index.parts[first : first + size]):
                    for name, kind in product(names, kinds):
                        tensor = self._get(name, kind)
                        if rank == self._ranks.rank:
                            own[f"{kind}.{name}"] = tensor.cpu()
                if own:  # all write at once
                    folder = folders.enter_context(
                        self._store.new_folder(f"{key}/part-{first + self._ranks.rank}")
                    )
                    save_tensors(own, folder / _FILE)
                    folders.callback(write_checksums, folder)
            self._upload = self._uploader.submit(self._finish, folders.pop_all(), key, index, older)

    def wait(self) -> None:
        upload, self._upload = self._upload, None
        if upload:
            upload.result()

    def load(self, key: str) -> None:
        index = self._without_other_media(load(self._store, f"{key}/{STATE_INDEX}", StateIndex))
        if {name for part in index.parts for name in part} != self._parameters.keys():
            raise InputError(f"{self._store.locate(key)} is the state of another model")
        for number in range(self._ranks.rank, len(index.parts), self._ranks.size):
            self._check_part(f"{key}/part-{number}", index.parts[number], index)  # all download at once
        self._set_all(key, index, (_WEIGHT,))
        # This also copies the float32 weights to those that the model computes with.
        self._trainer.step_in_place()
        self._set_all(key, index, _MOMENTS if index.optimizer_steps else ())
        for own in self._trainer.optimizer.state.values():
            own["step"].fill_(index.optimizer_steps)
        self._store.release(key)

    def _without_other_media(self, index: StateIndex) -> StateIndex:
        """Release 0.1.0 also stored Gemma 3's vision tower, which no gradient had reached."""
        unreached = modules_for_other_media(self._trainer.policy.model)
        modules = self._trainer.scorer.named_modules()
        prefixes = tuple(f"{name}." for name, module in modules if module in unreached)
        parts = [[name for name in part if not name.startswith(prefixes)] for part in index.parts]
        return index.model_copy(update={"parts": parts})

    def _check_part(self, key: str, names: Sequence[str], index: StateIndex) -> None:
        place = self._store.locate(key)
        if not self._store.exists(f"{key}/{_FILE}"):
            raise Damaged(place, "it is missing")
        file = verify_checksums(self._store.folder(key), place) / _FILE
        kinds = (_WEIGHT, *(_MOMENTS if index.optimizer_steps else ()))
        wanted = {f"{kind}.{name}": shape_of(self._parameters[name]) for name in names for kind in kinds}
        try:
            found = {name: tensor.shape for name, tensor in read_header(file).items() if name in wanted}
            check_shapes("its tensors are not those of this model", found, wanted)
        except InputError as error:
            raise Damaged(place, str(error)) from error

    def _finish(self, folders: ExitStack, key: str, index: StateIndex, older: Sequence[str]) -> None:
        try:
            folders.close()
        except BaseException:
            self._ranks.all_in_background(False)
            raise
        if not self._ranks.all_in_background(True):
            raise LorimerError(f"another rank could not write its part of {self._store.locate(key)}")
        if self._ranks.rank == 0:
            save(self._store, f"{key}/{STATE_INDEX}", index)
            for one in older:
                self._store.remove(f"{one}/{STATE_INDEX}")
                self._store.remove(one)

    def _parts(self) -> Iterator[list[str]]:
        part: list[str] = []
        size = 0
        for name, parameter in self._parameters.items():
            part.append(name)
            size += shape_of(parameter).numel()
            if size >= _PART_ELEMENTS:
                yield part
                part, size = [], 0
        yield from filter(None, [part])

    def _get(self, name: str, kind: str) -> Tensor:
        parameter = self._parameters[name]
        if not self._trainer.backend.stage:
            value = parameter if kind == _WEIGHT else self._trainer.optimizer.state[parameter].get(kind)
            value = torch.zeros_like(parameter) if value is None else value
        elif kind == _WEIGHT:
            value = deepspeed.utils.safe_get_full_fp32_param(parameter)
        else:
            value = deepspeed.utils.safe_get_full_optimizer_state(parameter, kind)
        if not value.detach().sum().isfinite():
            raise NonRetryableError(
                f"{name} is no longer finite, so it was not saved; lower train.learning_rate"
            )
        return value.detach().contiguous()

    def _set_all(self, key: str, index: StateIndex, kinds: Sequence[str]) -> None:
        for number, names in enumerate(index.parts):
            reader = number % self._ranks.size
            is_own = reader == self._ranks.rank
            saved = load_file(self._store.folder(f"{key}/part-{number}") / _FILE) if is_own else {}
            for name in names:
                for kind in kinds:
                    value = (
                        saved[f"{kind}.{name}"] if is_own else torch.empty(shape_of(self._parameters[name]))
                    )
                    self._set(self._parameters[name], kind, self._ranks.from_rank(reader, value))

    @torch.no_grad()
    def _set(self, parameter: Tensor, kind: str, value: Tensor) -> None:
        stage = self._trainer.backend.stage
        if not stage:
            target = parameter if kind == _WEIGHT else self._trainer.optimizer.state[parameter].get(kind)
            if target is not None:
                target.copy_(value)
        elif stage == 3:
            # DeepSpeed's setter for whole tensors fails on one that does not divide among the ranks.
            share = pad(value.flatten(), (0, -value.numel() % self._ranks.size)).chunk(self._ranks.size)
            if kind == _WEIGHT:
                deepspeed.utils.safe_set_local_fp32_param(parameter, share[self._ranks.rank])
            else:
                deepspeed.utils.safe_set_local_optimizer_state(parameter, share[self._ranks.rank], kind)
        elif kind == _WEIGHT:
            deepspeed.utils.safe_set_full_fp32_param(parameter, value)
        else:
            deepspeed.utils.safe_set_full_optimizer_state(parameter, value, kind)
