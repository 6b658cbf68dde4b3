"""Full weights from the trainer's GPUs to vLLM's, by vLLM's own NCCL sender."""

import os
import socket
import sys
from collections.abc import Iterator
from itertools import accumulate
from typing import Any
from urllib.parse import urlsplit

import orjson
import torch
from torch import Tensor
from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine

from lorimer.core.errors import LorimerError
from lorimer.inference.weight_sync import WeightSyncClient
from lorimer.model.policy import Policy
from lorimer.training.checkpoints.model_files import published_shapes, published_tensors


class NcclSender:
    """Every rank makes one and calls `send`. The first rank and all the replicas' GPUs form one group."""

    def __init__(self, policy: Policy, control: WeightSyncClient, rank: int) -> None:
        self.control = control
        sizes = (
            []
            if rank
            else control.map_replicas(lambda base: control.call(base, "POST", "/transfer/size")["world_size"])
        )
        self._client = _Client(control, sizes)
        address, port = _own_address(control.replicas[0])
        info = NCCLTrainerInitInfo(address, port, 1 + sum(sizes), rank=rank)
        self._engine = NCCLTrainerWeightTransferEngine.trainer_init(
            info, client=self._client, source=_Source(policy)
        )

    def send(self, version: int) -> None:
        self._client.version = version
        self._engine.send_weights()


class _Source(WeightSource):  # type: ignore[misc]
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def metadata(self) -> list[ParamMeta]:
        shapes = published_shapes(self._policy)
        return [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in shapes.items()]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """vLLM takes these on two streams in turn, so each is a copy that no other stream still works on."""
        for name, tensor in published_tensors(self._policy):
            _finish_gpu_work()
            copy = tensor.clone()
            _finish_gpu_work()
            yield name, copy


def _finish_gpu_work() -> None:
    if torch.cuda.is_available():
        torch.cuda.current_stream().synchronize()


class _Client:
    """vLLM's own knows one server, and no key."""

    def __init__(self, control: WeightSyncClient, sizes: list[int]) -> None:
        self.version = 0
        self._control = control
        self._offsets = dict(zip(control.replicas, accumulate(sizes, initial=1), strict=False))

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        def init(base: str) -> None:
            body = {"init_info": init_info | {"rank_offset": self._offsets[base]}}
            self._control.call(base, "POST", "/transfer/init", orjson.dumps(body))

        self._control.post_to_each("/transfer/shutdown")  # of an earlier trainer's group
        self._control.map_replicas(init)

    def start_weight_update(self) -> None:
        self._control.post_to_each("/transfer/start")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """On a thread. The main one is inside NCCL, where it would wait for a failed replica for ever."""
        try:
            self._control.post_to_each("/transfer/update", {"update_info": update_info})
        except LorimerError as error:
            print(f"lorimer: {error}", file=sys.stderr, flush=True)
            os._exit(error.exit_code)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._control.post_to_each("/transfer/finish", {"weight_version": str(self.version)})


def _own_address(server: str) -> tuple[str, int]:
    """The one by which this machine reaches that server, and a free port. Nothing is sent."""
    family, _, _, _, address = socket.getaddrinfo(urlsplit(server).hostname, urlsplit(server).port or 80)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        own = probe.getsockname()[0]
    with socket.create_server((own, 0), family=family) as listener:
        return own, listener.getsockname()[1]
