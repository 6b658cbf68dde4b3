"""Sharing out this machine's GPUs and cores between the trainer and the model servers."""

import os

from lorimer.config.whole import Config
from lorimer.core.errors import InputError

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def check_gpus(config: Config) -> None:
    """For a run on this machine."""
    if config.train.pods > 1:
        raise InputError("train.pods is for a cluster: `lorimer submit` starts a run there")
    serving = 0 if config.engine.url else _gpus_of_a_replica(config) * config.engine.replicas
    # Beside vLLM, a lone rank takes a GPU without being asked to.
    training = config.train.gpus or int(bool(serving) and config.train.cpu_ranks == 1)
    wanted = training + serving
    present = len(_present()) if wanted else 0
    # NCCL cannot send full weights from a GPU to itself.
    can_share = config.train.lora_rank and max(training, serving) <= present
    if wanted > present and not can_share:
        raise InputError(
            f"train.gpus, engine.gpus and engine.replicas ask for {wanted} GPUs, but this machine has "
            f"{present}; with train.lora_rank, the trainer and the engine can share theirs"
        )


def trainer_variables(config: Config) -> dict[str, str]:
    """The trainer has the first GPUs. Without `train.gpus`, several ranks use none."""
    hidden = {_VISIBLE: ""} if config.train.cpu_ranks > 1 else {}
    return hidden | threads_for(_busy_processes(config))


def engine_variables(config: Config, replica: int) -> dict[str, str]:
    """Replicas take GPUs from the last one back."""
    each = _gpus_of_a_replica(config)
    own = {_VISIBLE: ",".join(_present()[::-1][replica * each :][:each])} if each else {}
    return own | threads_for(
        _busy_processes(config) if config.train.max_staleness else config.engine.replicas
    )


def _gpus_of_a_replica(config: Config) -> int:
    """Without `engine.gpus`, vLLM takes one GPU if there is any. Otherwise it must be a build for CPUs."""
    return config.engine.gpus or int(config.engine.is_vllm and bool(_present()))


def _busy_processes(config: Config) -> int:
    return config.train.ranks_per_pod + (config.engine.replicas if config.train.max_staleness else 0)


def threads_for(processes: int) -> dict[str, str]:
    """More threads than cores would make all of them slow."""
    share = max(len(os.sched_getaffinity(0)) // processes, 1)
    return {} if processes == 1 or "OMP_NUM_THREADS" in os.environ else {"OMP_NUM_THREADS": str(share)}


def _present() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    return os.environ[_VISIBLE].split(",")[:count] if _VISIBLE in os.environ else list(map(str, range(count)))
