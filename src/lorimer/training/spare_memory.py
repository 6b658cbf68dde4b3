"""How much of a GPU's memory a training pass leaves unused."""

import torch

from lorimer.training.memory import ModelDimensions, estimate_pass_memory
from lorimer.training.settings import TrainConfig

# The rest allows for an estimate that is too low, and for memory lost between torch's blocks.
_USABLE_SHARE = 0.9


def spare_gpu_bytes(shape: ModelDimensions, settings: TrainConfig, tokens: int) -> float:
    """Memory that another process holds, such as a vLLM on the same GPU, is not spare."""
    free, total = torch.cuda.mem_get_info()
    allowed = total * torch.cuda.get_per_process_memory_fraction()
    capacity = min(free + torch.cuda.memory_reserved(), allowed)
    need = estimate_pass_memory(shape, settings, tokens, on_gpu=True)
    fixed = max(need.fixed, torch.cuda.memory_allocated())
    return max(_USABLE_SHARE * capacity - fixed - need.per_token * tokens, 0)
