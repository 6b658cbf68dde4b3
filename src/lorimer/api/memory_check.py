"""This module compares the memory that a run would need with what this machine, or a given GPU, has."""

import psutil
import torch

from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.core.wording import format_count
from lorimer.model.loading.source import locate_model
from lorimer.training.memory import (
    ModelDimensions,
    estimate_engine_memory,
    estimate_trainer_memory,
    read_dimensions,
)
from lorimer.training.settings import TrainConfig

_DEFAULT_GPU_GB = 80


def check_memory_fits(config: Config, gpu_gb: float | None) -> str:
    """Describe what the trainer and a model server would take. Raise an error if either would not fit."""
    dimensions = read_dimensions(locate_model(config.model, weights=False))
    finding = _check_trainer(config, dimensions, gpu_gb)

    engine = config.engine
    if not engine.gpus or engine.url:
        return finding
    need = estimate_engine_memory(
        dimensions, config.train, engine.gpus, _count_cached_tokens(config), on_gpu=True
    )
    contexts = need.max_tokens(_measure_gpu(gpu_gb) * engine.gpu_share) // need.tokens
    finding += (
        f". A model server takes {_format_gb(need.fixed)} of each GPU, "
        f"and its KV cache has room for {format_count(contexts, 'episode')} of full length"
    )
    if not contexts:
        raise InputError(f"{finding}; raise engine.gpus or engine.gpu_share, or lower episode.context_tokens")
    return finding


def _check_trainer(config: Config, dimensions: ModelDimensions, gpu_gb: float | None) -> str:
    train = config.train
    uses_local_gpu = torch.cuda.is_available() and train.cpu_ranks == 1
    on_gpu = bool(train.gpus or gpu_gb or uses_local_gpu)
    if on_gpu:
        capacity = _measure_gpu(gpu_gb)
        owner = "each GPU's"
    else:
        capacity = psutil.virtual_memory().total / train.cpu_ranks
        owner = "the machine's" if train.cpu_ranks == 1 else "each rank's"

    if not config.needs_server:  # The embedded engine's cache shares the trainer's memory.
        cache = estimate_engine_memory(
            dimensions, train, config.engine.gpus, _count_cached_tokens(config), on_gpu
        )
        capacity -= cache.per_token * cache.tokens

    need = estimate_trainer_memory(dimensions, train, config.episode.context_tokens, on_gpu)
    finding = f"training takes about {_format_gb(need.total)} of {owner} {_format_gb(capacity)}"
    if need.host:
        finding += f", and {_format_gb(need.host * train.ranks_per_pod)} of each host's memory"
    finding += (
        f"; the longest episode that would fit has about {round(need.max_tokens(capacity), -3):,} tokens"
    )
    if need.total > capacity:
        raise InputError(f"{finding}. To make it fit, {_list_ways_to_save(train, on_gpu)}")
    return finding


def _list_ways_to_save(train: TrainConfig, on_gpu: bool) -> str:
    settings = ["train.lora_rank", "train.offload"]
    if not train.uses_activation_checkpointing(on_gpu):
        settings.append("train.activation_checkpointing")
    return (
        "lower episode.context_tokens or train.micro_batch_tokens; "
        f"or set {', '.join(settings)}, or more train.gpus"
    )


def _count_cached_tokens(config: Config) -> int:
    """vLLM needs room for one whole context, and fills the rest of its share with more."""
    return config.episode.context_tokens if config.engine.is_vllm else config.episode.cache_tokens


def _measure_gpu(gpu_gb: float | None) -> float:
    """Return one GPU's memory in bytes: as given, else this machine's, else that of a common GPU."""
    if gpu_gb:
        return gpu_gb * 1e9
    if torch.cuda.is_available():
        return float(torch.cuda.get_device_properties(0).total_memory)
    return _DEFAULT_GPU_GB * 1e9


def _format_gb(size: float) -> str:
    decimals = 1 if size < 1e10 else 0
    return f"{size / 1e9:,.{decimals}f} GB"
