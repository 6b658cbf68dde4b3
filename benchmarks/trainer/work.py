"""The work that both sides do: one update on recorded groups, none of which is flat."""

import torch

from benchmarks import recorded
from benchmarks.peer import WORK
from lorimer.core.records import Batch, is_flat

GROUPS, TIMED_STEPS = 3, 2
# So small that every step has the same gradient.
LEARNING_RATE = 1e-12
GRADIENTS = WORK / "trainer"


def batch() -> Batch:
    uneven = [group for group in recorded.groups() if not is_flat([one.reward for one in group])]
    return Batch(groups=uneven[:GROUPS])


def sample_of_gradient(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([one.grad.flatten()[::97].cpu() for one in model.parameters() if one.grad is not None])


def wait_for_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
