"""A model's weights as its makers publish them, a layer at a time, with any adapter merged in."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from lorimer.errors import Hopeless
from lorimer.model.policy import Policy
from lorimer.training.backend import shape_of, whole

_SHARD_BYTES = 2 << 30
_BASE = ".base_layer."


def published_tensors(
    model: PreTrainedModel, fetch: Callable[[Tensor], Tensor] = whole
) -> Iterator[tuple[str, Tensor]]:
    """Under ZeRO-3, every rank must go through all of them. Fused experts are taken apart again."""
    for _, layer in groupby(_saved(model).items(), key=lambda item: re.findall(r"\.\d+\.", item[0])[:1]):
        tensors = {name.replace(_BASE, "."): _merged(model, name, tensor, fetch) for name, tensor in layer}
        yield from revert_weight_conversion(model, tensors).items()


def write_model(policy: Policy, folder: Path) -> Iterator[Path]:
    """Fills a folder that `from_pretrained` opens, and yields each file as it is ready."""
    model, shard, places = policy.model, dict[str, Tensor](), dict[str, str]()
    size = sum(shape_of(one).numel() * one.element_size() for one in _saved(model).values())

    def flush() -> Path:
        name = (
            "model.safetensors"
            if size <= _SHARD_BYTES
            else f"model-{len(set(places.values())):05}.safetensors"
        )
        save_tensors(shard, folder / name)
        places.update(dict.fromkeys(shard, name))
        shard.clear()
        return folder / name

    for name, tensor in published_tensors(model):
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise Hopeless(f"{name} is no longer finite, so it was not saved; lower train.learning_rate")
        if shard and sum(one.nbytes for one in (*shard.values(), tensor)) > _SHARD_BYTES:
            yield flush()
        # A copy, because safetensors refuses views of one buffer.
        shard[name] = tensor.to("cpu", copy=tensor.untyped_storage().nbytes() > tensor.nbytes).contiguous()
    yield flush()
    if size > _SHARD_BYTES:
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    policy.tokenizer.save_pretrained(folder)
    yield from (path for path in sorted(folder.iterdir()) if path.suffix != ".safetensors")


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file(tensors, file, {"format": "pt"})
    except SafetensorError as error:  # a full disk
        raise OSError(f"{file}: {error}") from error


def _saved(model: PreTrainedModel) -> dict[str, Tensor]:
    """A tied weight comes once."""
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    return {
        name: own[name] for name in model.state_dict(keep_vars=True) if name in own and ".lora_" not in name
    }


def _merged(model: PreTrainedModel, name: str, tensor: Tensor, fetch: Callable[[Tensor], Tensor]) -> Tensor:
    if not name.endswith(f"{_BASE}weight"):
        return fetch(tensor)
    from lorimer.model.adapters import factors

    down, up, scale = factors(model.get_submodule(name.partition(_BASE)[0]))  # type: ignore[arg-type]
    return (fetch(tensor).float() + scale * fetch(up).float() @ fetch(down).float()).to(tensor.dtype)
