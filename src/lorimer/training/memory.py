"""This module estimates how much memory a run will take, from its model's config alone."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedConfig

from lorimer.core.errors import InputError, first_line
from lorimer.model.architecture import (
    build_empty_model,
    find_decoder_layers,
    find_lora_targets,
)
from lorimer.model.operations import count_parameters
from lorimer.model.tokenizer import load_model_config
from lorimer.training.layer_sizes import CacheSizes, count_activations, count_per_pair, measure_cache
from lorimer.training.lm_head import LOGITS_PER_CHUNK
from lorimer.training.settings import TrainConfig

# These cover libraries, CUDA's context and buffers for communication.
_OVERHEAD_BYTES = {"cpu": 1.0e9, "cuda": 4.0e9}
_HOST_BYTES_PER_GPU = 12e9
_COPIES_OF_LOGITS = 4
_FLOAT32_BYTES = 4
# The rest of a GPU allows for an estimate that is too low, and for memory lost between torch's blocks.
_USABLE_GPU_SHARE = 0.9


@dataclass(frozen=True)
class ModelDimensions:
    """ModelDimensions hold the sizes that decide a model's memory. They count numbers, not bytes."""

    parameters: int
    largest_part: int  # the parameters of the largest layer or embedding
    adapter_per_rank: int  # the parameters of a LoRA adapter of rank 1
    layers: int
    hidden: int
    activations: int  # what one layer keeps of one token for the backward pass
    per_pair: float  # what one layer keeps of each pair of tokens, if its attention is quadratic
    cache: CacheSizes


@dataclass(frozen=True)
class MemoryEstimate:
    """A MemoryEstimate gives the bytes that one rank, or one of a model server's GPUs, needs."""

    fixed: float
    per_token: float
    tokens: int
    host: float = 0  # what is offloaded to the host's memory, which `total` leaves out
    per_pair: float = 0  # for each pair of tokens

    @property
    def total(self) -> float:
        return self.fixed + self.per_token * self.tokens + self.per_pair * self.tokens**2

    def max_tokens(self, capacity: float) -> int:
        """Return how many tokens would fit in that many bytes."""
        room = max(capacity - self.fixed, 0)
        # This form of the quadratic formula also holds if `per_pair` is 0.
        return int(2 * room / (self.per_token + math.sqrt(self.per_token**2 + 4 * self.per_pair * room)))


def read_dimensions(folder: Path) -> ModelDimensions:
    """Return the dimensions of the model in a folder, which need not hold the weights."""
    model_config = load_model_config(folder)
    try:
        return measure_dimensions(model_config)
    except ValueError as error:
        raise InputError(f"{folder} is not a language model: {first_line(error)}") from error


def measure_dimensions(model_config: PreTrainedConfig) -> ModelDimensions:
    model = build_empty_model(model_config)
    config = model.config.get_text_config()
    if getattr(config, "is_heterogeneous", False):  # as in Gemma 4, whose last layer has the widest heads
        config = config.per_layer_config[-1]

    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    lora_targets = find_lora_targets(model).values()
    return ModelDimensions(
        parameters=count_parameters(model),
        largest_part=max(map(count_parameters, [*find_decoder_layers(model), *embeddings])),
        adapter_per_rank=sum(layer.in_features + layer.out_features for layer in lora_targets),
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        activations=count_activations(model, config),
        per_pair=count_per_pair(model, config),
        cache=measure_cache(config),
    )


def estimate_trainer_memory(
    model: ModelDimensions, train: TrainConfig, context_tokens: int, on_gpu: bool
) -> MemoryEstimate:
    """Return what one rank needs for the longest forward pass that the settings allow."""
    tokens = max(train.resolve_micro_batch_tokens(on_gpu, context_tokens), context_tokens)
    return estimate_pass_memory(model, train, tokens, on_gpu)


def estimate_pass_memory(
    model: ModelDimensions, train: TrainConfig, tokens: int, on_gpu: bool
) -> MemoryEstimate:
    """Return what one rank needs for a forward and backward pass over that many tokens."""
    device = "cuda" if on_gpu else "cpu"
    number_bytes = _bytes_per_number(train, on_gpu)
    stage = train.resolve_zero_stage(train.resolve_precision(on_gpu))
    trained = count_trained_parameters(model, train)

    copies = 2 if train.needs_reference_model else 1
    weights = copies * model.parameters * number_bytes / (train.ranks if stage == 3 else 1)
    gradients = trained * (_FLOAT32_BYTES / train.ranks if stage > 1 else number_bytes)
    # AdamW has two moments, and ZeRO adds a float32 copy of the weights.
    optimizer = trained * _FLOAT32_BYTES * (3 if stage else 2) / train.ranks

    offloaded = 0.0
    if train.offload != "none":
        offloaded += optimizer + gradients
    if train.offload == "all":
        offloaded += weights

    temporary = 0.0
    if stage == 3:
        temporary = 3 * model.largest_part * number_bytes  # a layer, its gradient and the next layer
    elif stage and not offloaded:
        temporary = gradients  # a step copies them

    if train.uses_activation_checkpointing(on_gpu):
        numbers_per_token = model.layers * model.hidden + 2 * model.activations
    else:
        numbers_per_token = (model.layers + 1) * model.activations

    logits = _COPIES_OF_LOGITS * _FLOAT32_BYTES * LOGITS_PER_CHUNK[device]
    fixed = weights + gradients + optimizer - offloaded + temporary + logits + _OVERHEAD_BYTES[device]
    per_token = numbers_per_token * number_bytes / train.sequence_parallel
    layers_at_once = 1 if train.uses_activation_checkpointing(on_gpu) else model.layers
    return MemoryEstimate(fixed, per_token, tokens, offloaded, layers_at_once * model.per_pair * number_bytes)


def estimate_trainer_pod_mb(model: ModelDimensions, train: TrainConfig, context_tokens: int) -> int:
    """Return the host memory to request for a trainer pod."""
    on_gpu = bool(train.gpus)
    estimate = estimate_trainer_memory(model, train, context_tokens, on_gpu)
    per_rank = estimate.host + (_HOST_BYTES_PER_GPU if on_gpu else estimate.total)
    total = per_rank * train.ranks_per_pod
    if on_gpu:
        # The model loads through the host. ZeRO-3's ranks share its files' pages, and copy a layer at a time.
        copies = 1 if train.shards_weights else train.ranks_per_pod
        total += copies * model.parameters * _bytes_per_number(train, on_gpu)
    return round(total / 2**20)


def estimate_engine_memory(
    model: ModelDimensions, train: TrainConfig, gpus: int, tokens: int, on_gpu: bool
) -> MemoryEstimate:
    """Return what an engine needs on each of its GPUs, with that many tokens in its cache.

    With `gpus`, the engine is taken to be vLLM, and the tokens to be those of one episode.
    """
    number_bytes = _bytes_per_number(train, on_gpu)
    shards = max(gpus, 1)
    fixed = model.parameters * number_bytes / shards + _OVERHEAD_BYTES["cuda" if on_gpu else "cpu"]
    cache = model.cache
    # The embedded engine keeps even the keys that have left a window.
    windowed_share = min(cache.window / tokens, 1) if gpus else 1
    layers = cache.full_layers + cache.windowed_layers * windowed_share
    # With more GPUs than key heads, each GPU has a copy of one.
    keys_and_values = layers * cache.per_layer * number_bytes / min(shards, cache.key_heads)
    recurrent_state = cache.recurrent_state * _FLOAT32_BYTES / shards
    return MemoryEstimate(fixed, keys_and_values + recurrent_state / tokens, tokens)


def estimate_spare_gpu_bytes(model: ModelDimensions, train: TrainConfig, tokens: int) -> float:
    """Return how much of this GPU's memory a pass over that many tokens would leave unused.

    Memory that another process holds, such as a vLLM on the same GPU, is not spare.
    """
    free, total = torch.cuda.mem_get_info()
    allowed = total * torch.cuda.get_per_process_memory_fraction()
    capacity = min(free + torch.cuda.memory_reserved(), allowed)
    estimate = estimate_pass_memory(model, train, tokens, on_gpu=True)
    fixed = max(estimate.fixed, torch.cuda.memory_allocated())
    return max(_USABLE_GPU_SHARE * capacity - fixed - estimate.per_token * tokens, 0)


def count_trained_parameters(model: ModelDimensions, train: TrainConfig) -> int:
    if train.lora_rank:
        return model.adapter_per_rank * train.lora_rank
    return model.parameters


def _bytes_per_number(train: TrainConfig, on_gpu: bool) -> int:
    return 2 if train.resolve_precision(on_gpu) == "bfloat16" else _FLOAT32_BYTES
