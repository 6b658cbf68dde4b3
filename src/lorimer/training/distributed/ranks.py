"""The processes that train together, and the small things that they tell each other."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# A rank may wait for a whole batch, and the others' deaths are noticed in other ways.
_PATIENCE = timedelta(days=7)


class Ranks:
    """Without a `store` to meet at, this process is the only one."""

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None, local_rank: int = 0) -> None:
        self.rank, self.size = rank, size
        os.environ["LOCAL_RANK"] = str(local_rank)
        if store is None:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        if on_gpu := torch.cuda.is_available():
            torch.cuda.set_device(local_rank)
        if not dist.is_initialized():
            store = dist.HashStore() if store is None else store  # type: ignore[attr-defined]
            dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=size)
        self._main, self._background = (
            dist.new_group(backend="gloo", timeout=_PATIENCE) if size > 1 else None for _ in range(2)
        )

    def sum(self, values: Tensor) -> Tensor:
        return self._reduced(values, dist.ReduceOp.SUM, self._main)

    def max(self, value: float) -> float:
        return self._reduced(torch.tensor(float(value)), dist.ReduceOp.MAX, self._main).item()

    def barrier(self) -> None:
        self.max(0)

    def all_in_background(self, is_so: bool) -> bool:
        """For the one thread that works beside training."""
        return bool(self._reduced(torch.tensor(float(is_so)), dist.ReduceOp.MIN, self._background))

    def from_rank(self, source: int, tensor: Tensor) -> Tensor:
        """The others give a tensor of the right shape, to be filled."""
        if self.size > 1:
            dist.broadcast(tensor, source, self._main)
        return tensor

    def from_first(self, data: bytes) -> bytes:
        length = int(self.from_rank(0, torch.tensor(len(data))))
        buffer = torch.tensor(list(data.ljust(length)), dtype=torch.uint8)
        return self.from_rank(0, buffer).numpy().tobytes()

    def _reduced(self, values: Tensor, operation: Any, group: Any) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values, operation, group)
        return values
