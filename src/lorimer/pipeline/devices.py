"""This module shares this machine's GPUs and cores between the trainer and the model servers.

The trainer takes the first GPUs, and the servers' replicas take theirs from the last one back.
"""

import os

from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.metrics.address import shift_port

_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


def check_gpus(config: Config) -> None:
    """Refuse a run on this machine that asks for more than the machine has."""
    train = config.train
    if train.pods > 1:
        raise InputError("train.pods is for a cluster: `lorimer submit` starts a run there")

    training, serving = _count_wanted_gpus(config)
    wanted = training + serving
    present = len(_list_gpus()) if wanted else 0

    # NCCL cannot send full weights from a GPU to itself, so only LoRA can share.
    can_share = train.lora_rank and max(training, serving) <= present
    if wanted > present and not can_share:
        raise InputError(
            f"train.gpus, engine.gpus and engine.replicas ask for {wanted} GPUs, but this machine has "
            f"{present}; with train.lora_rank, the trainer and the engine can share theirs"
        )
    if train.gpus:  # torch counts even the GPUs whose driver is too old for it
        from lorimer.pipeline.nvidia_driver import check_cuda_starts  # This imports torch.

        check_cuda_starts()


def trains_on_gpu(config: Config) -> bool:
    """Tell whether the trainer uses GPUs. A lone rank takes one without being asked to, if there is any."""
    return bool(config.train.gpus or (config.train.cpu_ranks == 1 and _list_gpus()))


def shares_gpus(config: Config) -> bool:
    """Tell whether the trainer and the model servers have a GPU of this machine in common."""
    training, serving = _count_wanted_gpus(config)
    if not (config.train.lora_rank and training and serving):
        return False
    return max(training, serving) <= len(_list_gpus()) < training + serving


def find_trainer_share(config: Config) -> float:
    """Return the share of a GPU's memory that the model servers on this machine leave to the trainer."""
    return 1 - config.engine.gpu_share if config.engine.is_vllm and shares_gpus(config) else 1.0


def trainer_variables(config: Config) -> dict[str, str]:
    """Return the environment variables for the trainer's ranks."""
    variables = share_threads(_count_busy_processes(config)) | shift_port(1)
    if config.train.cpu_ranks > 1:
        variables[_VISIBLE_GPUS] = ""
    return variables


def engine_variables(config: Config, replica: int) -> dict[str, str]:
    """Return the environment variables for one replica of the model server."""
    overlaps_training = config.train.max_staleness > 0
    variables = share_threads(_count_busy_processes(config) if overlaps_training else config.engine.replicas)
    variables |= shift_port(2 + replica)
    count = _count_gpus_per_replica(config)
    if count:
        last_first = _list_gpus()[::-1]
        variables[_VISIBLE_GPUS] = ",".join(last_first[replica * count : (replica + 1) * count])
    return variables


def share_threads(processes: int) -> dict[str, str]:
    """Return the variable that gives each process its share of the cores. More threads would slow all."""
    if processes == 1 or "OMP_NUM_THREADS" in os.environ:
        return {}
    return {"OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // processes, 1))}


def _count_wanted_gpus(config: Config) -> tuple[int, int]:
    """Return how many GPUs the trainer asks for, and how many the model servers do."""
    serving = 0 if config.engine.url else _count_gpus_per_replica(config) * config.engine.replicas
    training = config.train.gpus
    if not training and serving and config.train.cpu_ranks == 1:
        training = 1  # beside vLLM, a lone rank takes a GPU without being asked to
    return training, serving


def _count_gpus_per_replica(config: Config) -> int:
    if config.engine.gpus:
        return config.engine.gpus
    # vLLM takes one GPU if there is any. Otherwise it must be a build for CPUs.
    return 1 if config.engine.is_vllm and _list_gpus() else 0


def _count_busy_processes(config: Config) -> int:
    """Return how many processes compute while the trainer does."""
    replicas = config.engine.replicas if config.train.max_staleness else 0
    return config.train.ranks_per_pod + replicas


def _list_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    if _VISIBLE_GPUS in os.environ:
        return os.environ[_VISIBLE_GPUS].split(",")[:count]
    return [str(index) for index in range(count)]
