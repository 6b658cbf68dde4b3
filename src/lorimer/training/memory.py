"""How much memory a run will take, from its model's config alone."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn
from transformers import PreTrainedConfig

from lorimer.core.errors import InputError, first_line
from lorimer.model.architecture import decoder_layers, empty_model, expert_blocks, layers_to_adapt
from lorimer.model.tokenizer import load_model_config
from lorimer.training.lm_head import LOGITS_AT_ONCE
from lorimer.training.settings import TrainConfig

# Libraries, CUDA's context and buffers for communication.
_OVERHEAD = {False: 1.0e9, True: 4.0e9}
_COPIES_OF_LOGITS = 4
_HOST_BYTES_A_GPU = 12e9


@dataclass(frozen=True)
class ModelDimensions:
    """Counts of numbers. A layer has `kept` of a token for the backward pass, and `cached` for sampling."""

    parameters: int
    largest_part: int
    adapter_per_rank: int
    layers: int
    hidden: int
    kept: int
    cached: int


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes, for one rank or for one of a server's GPUs. `host` is what is offloaded."""

    fixed: float
    per_token: float
    tokens: int
    host: float = 0

    @property
    def total(self) -> float:
        return self.fixed + self.per_token * self.tokens

    def max_tokens(self, capacity: float) -> int:
        return max(int((capacity - self.fixed) / self.per_token), 0)


def read_dimensions(folder: Path) -> ModelDimensions:
    model_config = load_model_config(folder)
    try:
        return measure_dimensions(model_config)
    except ValueError as error:
        raise InputError(f"{folder} is not a language model: {first_line(error)}") from error


def measure_dimensions(model_config: PreTrainedConfig) -> ModelDimensions:
    model = empty_model(model_config)
    config = model.config.get_text_config()
    if getattr(config, "is_heterogeneous", False):  # as in Gemma 4, whose last layer has the widest heads
        config = config.per_layer_config[-1]
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or hidden // heads
    keys, inner = (
        width * (getattr(config, "num_key_value_heads", None) or heads),
        getattr(config, "intermediate_size", None) or 4 * hidden,
    )
    mixing = 4 * inner
    if expert_blocks(model):
        mixing = getattr(config, "num_experts_per_tok", 1) * (
            4 * getattr(config, "moe_intermediate_size", inner) + 3 * hidden
        )
    parts = decoder_layers(model) + [one for one in model.modules() if isinstance(one, nn.Embedding)]
    return ModelDimensions(
        parameters=_size(model),
        largest_part=max(map(_size, parts)),
        adapter_per_rank=sum(one.in_features + one.out_features for one in layers_to_adapt(model).values()),
        layers=config.num_hidden_layers,
        hidden=hidden,
        kept=8 * hidden + 3 * heads * width + 3 * keys + mixing,
        cached=2 * keys,
    )


def estimate_trainer_memory(
    shape: ModelDimensions, train: TrainConfig, context_tokens: int, on_gpu: bool
) -> MemoryEstimate:
    """Return what one rank needs for the longest pass that the config allows."""
    tokens = max(train.resolve_micro_batch_tokens(on_gpu, context_tokens), context_tokens)
    return estimate_pass_memory(shape, train, tokens, on_gpu)


def estimate_pass_memory(
    shape: ModelDimensions, train: TrainConfig, tokens: int, on_gpu: bool
) -> MemoryEstimate:
    size = _number_size(train, on_gpu)
    stage = train.resolve_zero_stage(train.resolve_precision(on_gpu))
    trained = count_trained_parameters(shape, train)
    models = 2 if train.kl and not train.lora_rank else 1
    weights = models * shape.parameters * size / (train.ranks if stage == 3 else 1)
    gradients = trained * (4 / train.ranks if stage > 1 else size)
    optimizer = trained * (12 if stage else 8) / train.ranks
    host = (optimizer + gradients) * (train.offload != "none") + weights * (train.offload == "all")
    # ZeRO-3 holds a layer, its gradient and the next layer. At stages 1 and 2, a step copies the gradients.
    passing = 3 * shape.largest_part * size if stage == 3 else gradients * (stage > 0 and not host)
    logits = _COPIES_OF_LOGITS * 4 * LOGITS_AT_ONCE["cuda" if on_gpu else "cpu"]
    checkpoints = train.uses_activation_checkpointing(on_gpu)
    per_token = (
        shape.layers * shape.hidden + 2 * shape.kept if checkpoints else (shape.layers + 1) * shape.kept
    )
    fixed = weights + gradients + optimizer - host + passing + logits + _OVERHEAD[on_gpu]
    return MemoryEstimate(fixed, per_token * size, tokens, host)


def estimate_trainer_pod_mb(shape: ModelDimensions, train: TrainConfig, context_tokens: int) -> int:
    """Beside GPUs, it holds what is offloaded, and the model as it loads."""
    need = estimate_trainer_memory(shape, train, context_tokens, on_gpu := bool(train.gpus))
    ranks = (need.host + (_HOST_BYTES_A_GPU if on_gpu else need.total)) * train.ranks_per_pod
    return round((ranks + shape.parameters * _number_size(train, on_gpu) * on_gpu) / 2**20)


def count_trained_parameters(shape: ModelDimensions, train: TrainConfig) -> int:
    return shape.adapter_per_rank * train.lora_rank or shape.parameters


def estimate_engine_memory(
    shape: ModelDimensions, train: TrainConfig, gpus: int, tokens: int, on_gpu: bool
) -> MemoryEstimate:
    """vLLM needs room for one whole context, and fills the rest of its share with more."""
    size, parts = _number_size(train, on_gpu), max(gpus, 1)
    return MemoryEstimate(
        shape.parameters * size / parts + _OVERHEAD[on_gpu],
        shape.layers * shape.cached * size / parts,
        tokens,
    )


def _number_size(train: TrainConfig, on_gpu: bool) -> int:
    return 2 if train.resolve_precision(on_gpu) == "bfloat16" else 4


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
