"""`lorimer doctor`'s estimate of memory, against what this machine or a named GPU has."""

import psutil
import torch

from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.model.loading.source import locate_model
from lorimer.training.memory import estimate_engine_memory, estimate_trainer_memory, read_dimensions

_USUAL_GPU_GB = 80
_TO_SAVE = (
    "lower episode.context_tokens or train.micro_batch_tokens; or set train.lora_rank, train.offload, "
    "train.activation_checkpointing, or more train.gpus"
)


def check_memory(config: Config, gpu_gb: float | None) -> str:
    shape, has_gpu = read_dimensions(locate_model(config.model, weights=False)), torch.cuda.is_available()
    train, engine = config.train, config.engine
    on_gpu = bool(train.gpus or gpu_gb or (has_gpu and train.cpu_ranks == 1))
    own = torch.cuda.get_device_properties(0).total_memory if has_gpu else _USUAL_GPU_GB * 1e9
    gpu = gpu_gb * 1e9 if gpu_gb else own
    capacity = gpu if on_gpu else psutil.virtual_memory().total / train.cpu_ranks
    need = estimate_trainer_memory(shape, train, config.episode.context_tokens, on_gpu)
    # vLLM needs room for one whole context, and fills the rest of its share with more.
    cached_tokens = config.episode.context_tokens if engine.is_vllm else config.episode.cache_tokens
    if not config.needs_server:
        capacity -= (
            cache := estimate_engine_memory(shape, train, engine.gpus, cached_tokens, on_gpu)
        ).per_token * cache.tokens
    where = "of each GPU's" if on_gpu else "of the machine's" if train.cpu_ranks == 1 else "of each rank's"
    said = f"training takes about {_gb(need.total)} {where} {_gb(capacity)}"
    said += f", and {_gb(need.host * train.ranks_per_pod)} of each host's memory" if need.host else ""
    said += f"; the longest episode that would fit has about {round(need.max_tokens(capacity), -3):,} tokens"
    if need.total > capacity:
        raise InputError(f"{said}. To make it fit, {_TO_SAVE}")
    if engine.gpus and not engine.url:
        need, share = (
            estimate_engine_memory(shape, train, engine.gpus, cached_tokens, on_gpu=True),
            gpu * engine.gpu_share,
        )
        contexts = need.max_tokens(share) // need.tokens
        said += f". A model server takes {_gb(need.fixed)} of each GPU, and holds {contexts} whole contexts"
        if not contexts:
            raise InputError(
                f"{said}; raise engine.gpus or engine.gpu_share, or lower episode.context_tokens"
            )
    return said


def _gb(size: float) -> str:
    return f"{size / 1e9:,.{1 if size < 1e10 else 0}f} GB"
