"""This module sends full weights from the trainer's GPUs to vLLM's, by vLLM's own NCCL sender."""

import os
import socket
import sys
from collections.abc import Iterator
from itertools import accumulate, chain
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
from lorimer.training.checkpoints.model_files import gather_weights, list_weight_shapes


class NcclSender:
    """An NcclSender joins rank 0 and the GPUs of all replicas in one NCCL group.

    Every rank must create one and call `send`, because every rank helps to gather the weights.
    """

    def __init__(self, policy: Policy, servers: WeightSyncClient, rank: int) -> None:
        def count_gpus(replica: str) -> int:
            gpus: int = servers.call(replica, "POST", "/transfer/size")["world_size"]
            return gpus

        replica_gpus = servers.map_replicas(count_gpus) if rank == 0 else []
        self._client = _TransferClient(servers, replica_gpus)
        address, port = _choose_own_address(servers.replicas[0])
        info = NCCLTrainerInitInfo(address, port, 1 + sum(replica_gpus), rank=rank)
        self._engine = NCCLTrainerWeightTransferEngine.trainer_init(
            info, client=self._client, source=_PolicyWeights(policy)
        )

    def send(self, version: int) -> None:
        self._client.version = version
        self._engine.send_weights()

    def close(self) -> None:
        """Leave the group. vLLM aborts it, which does not wait for members that have gone."""
        self._engine.shutdown()


class _PolicyWeights(WeightSource):  # type: ignore[misc]
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        # A server erases all its weights before an update, so it needs an encoder that was not loaded too.
        encoder = policy.image_encoder
        self._unloaded_encoder = encoder.stored_tensors if encoder and not encoder.is_in_model else {}

    def metadata(self) -> list[ParamMeta]:
        shapes = list_weight_shapes(self._policy) | self._unloaded_encoder
        return [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in shapes.items()]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """Yield copies that no CUDA stream still works on, because vLLM takes them on two streams in turn."""
        for name, tensor in chain(gather_weights(self._policy), self._unloaded_encoder.items()):
            _finish_gpu_work()
            copy = tensor.to(self._policy.device, copy=True)
            _finish_gpu_work()
            yield name, copy


def _finish_gpu_work() -> None:
    if torch.cuda.is_available():
        torch.cuda.current_stream().synchronize()


class _TransferClient:
    """A _TransferClient stands in for vLLM's own client, which knows only one server and sends no key."""

    def __init__(self, servers: WeightSyncClient, replica_gpus: list[int]) -> None:
        self.version = 0
        self._servers = servers
        # In the NCCL group, the trainer has rank 0 and the replicas' GPUs follow it.
        self._rank_offsets = dict(zip(servers.replicas, accumulate(replica_gpus, initial=1), strict=False))

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        def join_group(replica: str) -> None:
            body = {"init_info": init_info | {"rank_offset": self._rank_offsets[replica]}}
            self._servers.call(replica, "POST", "/transfer/init", orjson.dumps(body))

        self._servers.post_to_each("/transfer/shutdown")  # they may still be in an earlier trainer's group
        self._servers.map_replicas(join_group)

    def start_weight_update(self) -> None:
        self._servers.post_to_each("/transfer/start")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Tell the replicas to receive, and end this process as soon as one fails.

        vLLM calls this on a thread. The main thread and the other replicas are inside NCCL, where they would
        wait for ever.
        """
        body = orjson.dumps({"update_info": update_info})

        def receive_or_exit(replica: str) -> None:
            try:
                self._servers.call(replica, "POST", "/transfer/update", body)
            except LorimerError as error:
                print(f"lorimer: {error}", file=sys.stderr, flush=True)
                os._exit(error.exit_code)

        self._servers.map_replicas(receive_or_exit)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._servers.post_to_each("/transfer/finish", {"weight_version": str(self.version)})


def _choose_own_address(server_url: str) -> tuple[str, int]:
    """Return the address by which this machine reaches a server, and a free port there. Nothing is sent."""
    server = urlsplit(server_url)
    family, _, _, _, server_address = socket.getaddrinfo(server.hostname, server.port or 80)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route_finder:
        route_finder.connect(server_address)
        own_address = route_finder.getsockname()[0]
    with socket.create_server((own_address, 0), family=family) as listener:
        return own_address, listener.getsockname()[1]
