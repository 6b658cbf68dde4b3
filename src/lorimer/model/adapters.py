"""LoRA adapters, in the layout that peft and vLLM read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from lorimer.errors import InputError
from lorimer.model.architecture import layers_to_adapt

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PREFIX, _NAME = "base_model.model.", "default"


def add_adapter(model: PreTrainedModel, rank: int, alpha: int) -> LoraConfig:
    """The rest of the model is frozen."""
    targets = list(layers_to_adapt(model))
    if not targets:
        raise InputError(f"train.lora_rank: {type(model).__name__} has no linear layer to adapt")
    config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules=targets)
    with torch.random.fork_rng():
        torch.manual_seed(0)  # every rank must start alike
        inject_adapter_in_model(config, model)
    model.eval()
    return config


def adapted_layers(model: nn.Module) -> dict[str, LoraLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def factors(layer: LoraLayer) -> tuple[Tensor, Tensor, float]:
    """A, B and the scale: the layer's weight is its base's plus scale times B A."""
    return layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight, layer.scaling[_NAME]  # type: ignore[return-value]


def adapter_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{_PREFIX}{name}.lora_{letter}.weight": factor
        for name, layer in adapted_layers(model).items()
        for letter, factor in zip("AB", factors(layer)[:2], strict=True)
    }


def save_adapter(config: LoraConfig, tensors: Mapping[str, Tensor], folder: Path) -> None:
    config.save_pretrained(str(folder))
    save_file(dict(tensors), folder / ADAPTER_WEIGHTS)


@torch.no_grad()
def load_adapter(model: PreTrainedModel, folder: Path | None) -> None:
    """Into a model that has none yet, or one of the same rank. None makes it do nothing."""
    if folder and not adapted_layers(model):
        config = LoraConfig.from_pretrained(str(folder))
        add_adapter(model, config.r, config.lora_alpha)
    saved = load_file(folder / ADAPTER_WEIGHTS) if folder else {}
    for name, parameter in adapter_parameters(model).items():
        parameter.copy_(saved[name] if folder else torch.zeros(()))


@contextmanager
def without_adapter(model: nn.Module) -> Iterator[None]:
    """By a scale of 0, so that ZeRO-3 sees the same modules run, and the same weights trainable."""
    scales = {layer: layer.scaling[_NAME] for layer in adapted_layers(model).values()}
    try:
        for layer in scales:
            layer.scaling[_NAME] = 0
        yield
    finally:
        for layer, scale in scales.items():
            layer.scaling[_NAME] = scale
