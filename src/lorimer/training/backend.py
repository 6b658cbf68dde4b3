"""Starting DeepSpeed on one rank."""

import logging
import os
from typing import Any

import torch
import torch.distributed
from transformers import PreTrainedModel

_MAX_GRADIENT_NORM = 1.0


def start_deepspeed(model: PreTrainedModel, optimizer: torch.optim.Optimizer) -> Any:
    on_gpu = model.device.type == "cuda"
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if on_gpu else "cpu")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("LOCAL_RANK", "0")
    import deepspeed  # reads the variables above

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # One rank has no use for this op, which would take minutes to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if not torch.distributed.is_initialized():
        store = torch.distributed.HashStore()  # type: ignore[attr-defined]
        backend = "nccl" if on_gpu else "gloo"
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": _MAX_GRADIENT_NORM,
        "zero_optimization": {"stage": 0},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    # Averaging gradients over one rank only copies them.
    engine.enable_backward_allreduce = False
    return engine
