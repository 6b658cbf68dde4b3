"""This module adds, saves and loads LoRA adapters, in the layout that peft and vLLM read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from lorimer.core.errors import InputError, first_line
from lorimer.model.architecture import choose_auto_class, find_lora_targets, find_non_text_modules
from lorimer.model.loading.layout import ModelLayout
from lorimer.model.loading.source import ADAPTER_CONFIG
from lorimer.model.loading.tensor_checks import check_shapes
from lorimer.model.loading.tensor_files import save_tensors
from lorimer.model.policy import Policy

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_ADAPTER_NAME = "default"


@dataclass(frozen=True)
class Adapter:
    """An Adapter holds the factors A and B of each layer, by its name in the model that Lorimer runs."""

    rank: int
    alpha: int
    factors: dict[str, tuple[Tensor, Tensor]]


def add_adapter(model: PreTrainedModel, rank: int, alpha: int) -> LoraConfig:
    """Add a new adapter to a model, and freeze the rest of it."""
    targets = list(find_lora_targets(model))
    if not targets:
        raise InputError(f"train.lora_rank: {type(model).__name__} has no linear layer to adapt")
    config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules=targets)
    with torch.random.fork_rng():
        torch.manual_seed(0)  # every rank must start alike
        inject_adapter_in_model(config, model)
    model.eval()
    return config


def find_lora_layers(model: nn.Module) -> dict[str, LoraLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def get_lora_factors(layer: LoraLayer) -> tuple[Tensor, Tensor, float]:
    """Return A, B and the scale. The layer's weight is its base weight plus scale * B @ A."""
    return (
        layer.lora_A[_ADAPTER_NAME].weight,
        layer.lora_B[_ADAPTER_NAME].weight,
        layer.scaling[_ADAPTER_NAME],
    )  # type: ignore[return-value]


def extract_adapter(model: nn.Module, gather: Callable[[Tensor], Tensor] = Tensor.detach) -> Adapter:
    """Return a copy, on the CPU, of the adapter that `add_adapter` has added."""
    layers = find_lora_layers(model)
    copies = {}
    for name, layer in layers.items():
        down, up, _ = get_lora_factors(layer)
        copies[name] = (gather(down).to("cpu", copy=True), gather(up).to("cpu", copy=True))
    first = next(iter(layers.values()))
    return Adapter(first.r[_ADAPTER_NAME], first.lora_alpha[_ADAPTER_NAME], copies)


def save_adapter(
    adapter: Adapter, layout: ModelLayout, folder: Path, base: str, revision: str | None = None
) -> None:
    """Write the adapter for the model at `base`.

    Two classes open a model like Qwen3.5, with different names for its layers. peft and vLLM ignore the
    names of the other class, and would run the bare model. So each layer is stored under both of its names.
    """
    layers = adapter.factors | {
        layout.convert_to_full_name(name): pair for name, pair in adapter.factors.items()
    }
    config = _build_config(adapter, list(layers))
    config.base_model_name_or_path = base
    config.revision = revision
    if choose_auto_class(layout.config) is not AutoModelForCausalLM:
        config.task_type = None
        config.auto_mapping = {"base_model_class": layout.architecture, "parent_library": "transformers"}
    _write_files(config, layers, folder)


def prepare_adapter_for_vllm(folder: Path, layout: ModelLayout, scratch: Path) -> Path:
    """Return `folder` if it has exactly the names that vLLM looks for, or else a copy in `scratch`."""
    adapter = read_adapter(folder, layout)
    layers = {layout.convert_to_full_name(name): pair for name, pair in adapter.factors.items()}
    vllm_keys = {key for name in layers for key in _name_factors(name)}
    if load_file(folder / ADAPTER_WEIGHTS).keys() == vllm_keys:
        return folder
    _write_files(_build_config(adapter, list(layers)), layers, scratch)
    return scratch


def read_adapter(folder: Path, layout: ModelLayout) -> Adapter:
    """Read an adapter, and refuse it unless it has exactly the layers that Lorimer adapts in that model."""
    if not (folder / ADAPTER_CONFIG).is_file():
        raise InputError(f"{folder} holds no {ADAPTER_CONFIG}, so it is not an adapter")
    try:
        config = LoraConfig.from_pretrained(str(folder))
        stored = load_file(folder / ADAPTER_WEIGHTS)
    except (SafetensorError, OSError, ValueError, TypeError) as error:
        raise InputError(f"{folder} is not a whole adapter: {first_line(error)}") from error
    if not isinstance(config, LoraConfig) or config.use_rslora or config.alpha_pattern:
        raise InputError(f"{folder} is not a plain LoRA adapter")

    layers = find_lora_targets(layout.skeleton)
    expected_shapes = {}
    for name, layer in layers.items():
        down, up = _name_factors(name)
        expected_shapes[down] = (config.r, layer.in_features)
        expected_shapes[up] = (layer.out_features, config.r)
    tensors = _rename_for_skeleton(stored, layout)
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    check_shapes(f"the adapter in {folder} does not fit the model", shapes, expected_shapes)

    pairs = {}
    for name in layers:
        down, up = _name_factors(name)
        pairs[name] = (tensors[down], tensors[up])
    return Adapter(config.r, config.lora_alpha, pairs)


@torch.no_grad()
def load_adapter(policy: Policy, folder: Path | None) -> None:
    """Load an adapter for sampling, in place of any that the model has. None switches that one off."""
    model = policy.model
    if folder is None:
        for layer in find_lora_layers(model).values():
            layer.scaling[_ADAPTER_NAME] = 0
        return
    adapter = read_adapter(folder, policy.layout)
    if not find_lora_layers(model):
        add_adapter(model, adapter.rank, adapter.alpha)
    for name, layer in find_lora_layers(model).items():
        for parameter, saved in zip(get_lora_factors(layer)[:2], adapter.factors[name], strict=True):
            parameter.data = saved.to(parameter, copy=True)  # its rank may differ from the last one's
        layer.scaling[_ADAPTER_NAME] = adapter.alpha / adapter.rank


def _rename_for_skeleton(stored: dict[str, Tensor], layout: ModelLayout) -> dict[str, Tensor]:
    """Return an adapter's tensors under the names in the model that Lorimer runs.

    Layers that text never reaches are dropped, because release 0.1.0 also adapted Gemma 3's vision tower.
    """
    model = layout.skeleton
    non_text = find_non_text_modules(model)
    dropped = {
        key for name, module in model.named_modules() if module in non_text for key in _name_factors(name)
    }
    skeleton_keys: dict[str, str] = {}
    for name in find_lora_targets(model):
        skeleton_keys.update(
            zip(_name_factors(layout.convert_to_full_name(name)), _name_factors(name), strict=True)
        )
    return {skeleton_keys.get(key, key): tensor for key, tensor in stored.items() if key not in dropped}


def _name_factors(layer: str) -> tuple[str, str]:
    return f"{_PEFT_PREFIX}{layer}.lora_A.weight", f"{_PEFT_PREFIX}{layer}.lora_B.weight"


def _build_config(adapter: Adapter, layers: list[str]) -> LoraConfig:
    return LoraConfig(task_type="CAUSAL_LM", r=adapter.rank, lora_alpha=adapter.alpha, target_modules=layers)


def _write_files(config: LoraConfig, layers: dict[str, tuple[Tensor, Tensor]], folder: Path) -> None:
    config.inference_mode = True
    config.target_modules = sorted(layers)  # peft would write its set in another order each time
    config.save_pretrained(str(folder))
    tensors: dict[str, Tensor] = {}
    for name, pair in layers.items():
        # Copies, because safetensors refuses one tensor under two names.
        tensors.update(zip(_name_factors(name), map(Tensor.clone, pair), strict=True))
    save_tensors(tensors, folder / ADAPTER_WEIGHTS)


@contextmanager
def disable_adapter(model: nn.Module) -> Iterator[None]:
    """Run the model without its adapter in this block.

    This sets the adapter's scale to 0, so that ZeRO-3 still sees the same modules run and the same weights
    trainable.
    """
    scales = {layer: layer.scaling[_ADAPTER_NAME] for layer in find_lora_layers(model).values()}
    try:
        for layer in scales:
            layer.scaling[_ADAPTER_NAME] = 0
        yield
    finally:
        for layer, scale in scales.items():
            layer.scaling[_ADAPTER_NAME] = scale
