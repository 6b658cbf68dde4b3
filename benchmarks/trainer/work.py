"""Both sides take one update on recorded groups, none of which is flat."""

import torch

from benchmarks import recorded
from benchmarks.peer import WORK
from lorimer.core.records.episodes import Batch, is_flat

GROUPS = 3
TIMED_STEPS = 2
# So small that every step has the same gradient.
LEARNING_RATE = 1e-12
GRADIENTS = WORK / "trainer"


def batch() -> Batch:
    uneven = [group for group in recorded.groups() if not is_flat([episode.reward for episode in group])]
    return Batch(groups=uneven[:GROUPS])


def sample_of_gradient(model: torch.nn.Module) -> torch.Tensor:
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return torch.cat([gradient.flatten()[::97].cpu() for gradient in gradients])


def wait_for_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
