"""A trained model in the layout of the one that it was loaded from, with any adapter merged in."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, groupby, islice
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lorimer.core.errors import NonRetryableError
from lorimer.model.loading.side_files import updated_config
from lorimer.model.loading.source import SINGLE_FILE, WEIGHTS_INDEX
from lorimer.model.loading.tensor_files import save_tensors
from lorimer.model.policy import Policy
from lorimer.training.distributed.zero import shape_of, whole

_SHARD_BYTES = 2 << 30
_BASE = ".base_layer."


def published_tensors(
    policy: Policy, fetch: Callable[[Tensor], Tensor] = whole
) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors that the model holds, under its base's names, and gathers a layer at a time.

    Under ZeRO-3, every rank must go through all of them.
    """
    model = policy.model
    own = {name: one for name, one in model.state_dict(keep_vars=True).items() if ".lora_" not in name}
    for _, names in groupby(own, key=_layer_number):
        layer = {name.replace(_BASE, "."): _merged(model, name, own[name], fetch) for name in names}
        yield from policy.layout.as_stored(layer).items()


def published_shapes(policy: Policy) -> dict[str, Tensor]:
    """Gives the same tensors in the same order, on the meta device. One rank may ask alone."""
    return dict(
        published_tensors(policy, lambda one: torch.empty(shape_of(one), dtype=one.dtype, device="meta"))
    )


def write_model(policy: Policy, folder: Path) -> Iterator[Path]:
    """Fills a folder that opens wherever the policy's own did, and yields each file as it is ready."""
    planned = {name: one.to(_written_dtype(policy, name)) for name, one in published_shapes(policy).items()}
    planned |= policy.unloaded_tensors
    shards = _shards(planned)
    tensors = chain(_checked(published_tensors(policy)), policy.unloaded_tensors.items())
    for file, names in shards.items():
        # Copies, because safetensors refuses tied weights, and views of one buffer.
        shard = {
            name: tensor.to("cpu", planned[name].dtype, copy=True).contiguous()
            for name, tensor in islice(tensors, len(names))
        }
        save_tensors(shard, folder / file)
        del shard
        yield folder / file
    next(tensors, None)  # ranks also gather a tied head that is not written
    files = _side_files(policy)
    if len(shards) > 1:
        size = sum(one.nbytes for one in planned.values())
        places = {name: file for file, names in shards.items() for name in names}
        index = {"metadata": {"total_size": size}, "weight_map": places}
        files[WEIGHTS_INDEX] = json.dumps(index, indent=1).encode()
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
        yield folder / name


def _written_dtype(policy: Policy, name: str) -> torch.dtype:
    """The base's, except that 16 bits would round away much of what training in float32 has changed."""
    stored = policy.layout.stored[name].dtype
    return torch.float32 if policy.dtype == torch.float32 and stored.is_floating_point else stored


def _side_files(policy: Policy) -> dict[str, bytes]:
    files = dict(policy.side_files)
    dtype = "float32" if policy.dtype == torch.float32 else None
    files["config.json"] = updated_config(files["config.json"], policy.layout.architecture, dtype)
    template = policy.tokenizer.chat_template
    if isinstance(template, str):  # several named templates stay where the base has them
        files["chat_template.jinja"] = template.encode()
    return files


def _shards(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Gives the names in each file, in their order."""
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
    return {f"model-{at:05}-of-{len(shards):05}.safetensors": names for at, names in enumerate(shards, 1)}


def _checked(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise NonRetryableError(
                f"{name} is no longer finite, so it was not saved; lower train.learning_rate"
            )
        yield name, tensor


def _layer_number(name: str) -> list[str]:
    return re.findall(r"\.\d+\.", name)[:1]


def _merged(model: PreTrainedModel, name: str, tensor: Tensor, fetch: Callable[[Tensor], Tensor]) -> Tensor:
    if not name.endswith(f"{_BASE}weight"):
        return fetch(tensor)
    from lorimer.model.adapters import factors

    down, up, scale = factors(model.get_submodule(name.partition(_BASE)[0]))  # type: ignore[arg-type]
    return (fetch(tensor).float() + scale * fetch(up).float() @ fetch(down).float()).to(tensor.dtype)
