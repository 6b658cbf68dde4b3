"""This module writes a trained model in the layout of its base model, with any LoRA adapter merged in.

Under ZeRO-3 the weights are gathered a layer at a time. Every rank must take part, though only rank 0 writes.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lorimer.core.errors import NonRetryableError
from lorimer.inference.weight_sync import WeightsRef
from lorimer.model.architecture import find_layer_number
from lorimer.model.loading.side_files import update_config_json
from lorimer.model.loading.source import SINGLE_FILE, WEIGHTS_INDEX
from lorimer.model.loading.tensor_files import save_tensors
from lorimer.model.policy import Policy
from lorimer.store.base import Store
from lorimer.store.checksums import write_checksums
from lorimer.training.distributed.ranks import Ranks
from lorimer.training.distributed.zero import gather_parameter, get_full_shape
from lorimer.training.trainer import Trainer

_SHARD_BYTES = 2 << 30
# peft puts this in the name of each weight that it adapts.
_BASE_LAYER = ".base_layer."

_Gather = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class PolicyOnRanks:
    """This stands in for a trainer when a policy is to be saved without having been trained here."""

    policy: Policy
    ranks: Ranks


def save_model(trainer: Trainer | PolicyOnRanks, store: Store, key: str) -> None:
    """Put the trainer's model in the store. Every rank must call this."""
    if trainer.ranks.is_first:
        with store.new_folder(key) as folder:
            for _ in write_model(trainer.policy, folder):
                pass
            write_checksums(folder)
    else:
        help_gather_weights(trainer.policy)
    # If the other ranks went on to an NCCL operation, that could time out during a long upload.
    trainer.ranks.barrier()


def save_lora_adapter(trainer: Trainer | PolicyOnRanks, store: Store, key: str, base: WeightsRef) -> None:
    """Put the trainer's adapter in the store, naming `base` as its model. Every rank must call this."""
    from lorimer.model.adapters import extract_adapter, save_adapter

    adapter = extract_adapter(trainer.policy.model, gather_parameter)
    if trainer.ranks.is_first:
        with store.new_folder(key) as folder:
            save_adapter(adapter, trainer.policy.layout, folder, str(base.model), base.revision)
            _write_config_changes(trainer.policy, folder)
            write_checksums(folder)


def _write_config_changes(policy: Policy, folder: Path) -> None:
    """Say how the adapter's base must be loaded, if its rope is scaled. peft's config has no place for it."""
    if policy.rope_scaling:
        changes = policy.rope_scaling.describe_changes(policy.layout.config)
        (folder / "hf_overrides.json").write_text(json.dumps(changes, indent=1))


def gather_weights(policy: Policy, gather: _Gather = gather_parameter) -> Iterator[tuple[str, Tensor]]:
    """Yield the model's tensors, under the names that they have in the base model's files."""
    model = policy.model
    state = model.state_dict(keep_vars=True)
    names = [name for name in state if ".lora_" not in name]
    for _, names_in_layer in groupby(names, key=find_layer_number):
        layer = {
            name.replace(_BASE_LAYER, "."): _merge_adapter(model, name, state[name], gather)
            for name in names_in_layer
        }
        yield from policy.layout.convert_to_stored(layer).items()


def help_gather_weights(policy: Policy) -> None:
    """Take this rank's part while rank 0 goes through `gather_weights`."""
    for _ in gather_weights(policy):
        pass


def list_weight_shapes(policy: Policy) -> dict[str, Tensor]:
    """Return what `gather_weights` would yield, on the meta device. One rank may call this alone."""

    def make_meta_tensor(parameter: Tensor) -> Tensor:
        return torch.empty(get_full_shape(parameter), dtype=parameter.dtype, device="meta")

    return dict(gather_weights(policy, make_meta_tensor))


def write_model(policy: Policy, folder: Path) -> Iterator[Path]:
    """Fill a folder that opens wherever the base model's did, and yield each file once it is complete."""
    planned = {
        name: tensor.to(_choose_dtype(policy, name)) for name, tensor in list_weight_shapes(policy).items()
    }
    planned |= policy.unloaded_tensors
    shards = _plan_shards(planned)

    tensors = chain(_gather_finite_weights(policy), policy.unloaded_tensors.items())
    for file_name, names in shards.items():
        # These are copies, because safetensors refuses tied weights and views of one buffer.
        shard = {
            name: tensor.to("cpu", planned[name].dtype, copy=True).contiguous()
            for name, tensor in islice(tensors, len(names))
        }
        save_tensors(shard, folder / file_name)
        del shard
        yield folder / file_name
    next(tensors, None)  # the other ranks also gather a tied head, which is not written

    files = _prepare_side_files(policy)
    if len(shards) > 1:
        total_size = sum(tensor.nbytes for tensor in planned.values())
        weight_map = {name: file_name for file_name, names in shards.items() for name in names}
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        files[WEIGHTS_INDEX] = json.dumps(index, indent=1).encode()
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
        yield folder / name


def check_finite(name: str, tensor: Tensor) -> None:
    """Refuse to save a tensor that holds a NaN or an infinity."""
    if not tensor.sum(dtype=torch.float32).isfinite():
        raise NonRetryableError(f"{name} is no longer finite, so it was not saved; lower train.learning_rate")


def _gather_finite_weights(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in gather_weights(policy):
        check_finite(name, tensor)
        yield name, tensor


def _choose_dtype(policy: Policy, name: str) -> torch.dtype:
    """Return the base's dtype, unless its 16 bits would round away what training in float32 has changed."""
    stored_dtype = policy.layout.stored[name].dtype
    if policy.dtype == torch.float32 and stored_dtype.is_floating_point:
        return torch.float32
    return stored_dtype


def _prepare_side_files(policy: Policy) -> dict[str, bytes]:
    files = dict(policy.side_files)
    dtype = "float32" if policy.dtype == torch.float32 else None
    files["config.json"] = update_config_json(
        files["config.json"], policy.layout.architecture, dtype, policy.rope_scaling
    )
    template = policy.tokenizer.chat_template
    if isinstance(template, str):  # several named templates stay where the base has them
        files["chat_template.jinja"] = template.encode()
    return files


def _plan_shards(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Return the names of the tensors in each file, keeping their order."""
    shards: list[list[str]] = [[]]
    size = 0
    for name, tensor in tensors.items():
        if size and size + tensor.nbytes > _SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += tensor.nbytes

    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {
        f"model-{number:05}-of-{len(shards):05}.safetensors": names for number, names in enumerate(shards, 1)
    }


def _merge_adapter(model: PreTrainedModel, name: str, tensor: Tensor, gather: _Gather) -> Tensor:
    """Return a tensor's full value, plus what a LoRA adapter adds to it."""
    if not name.endswith(f"{_BASE_LAYER}weight"):
        return gather(tensor)
    from lorimer.model.adapters import get_lora_factors

    layer = model.get_submodule(name.partition(_BASE_LAYER)[0])
    down, up, scale = get_lora_factors(layer)  # type: ignore[arg-type]
    merged = gather(tensor).float() + scale * gather(up).float() @ gather(down).float()
    return merged.to(tensor.dtype)
