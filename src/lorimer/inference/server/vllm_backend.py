"""vLLM 0.32 as a model server's backend, in a process of its own."""

import asyncio
import json
import socket
import tempfile
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import orjson
from aiohttp import web

from lorimer.core.concurrency import task_group
from lorimer.core.errors import InfrastructureError, InputError
from lorimer.inference.engine import MODEL_NAME
from lorimer.inference.server.vllm_process import VllmProcess, vllm_process
from lorimer.inference.settings import BackendOptions, EngineConfig
from lorimer.model.loading.layout import ModelLayout, inspect_model_folder
from lorimer.model.loading.source import SINGLE_FILE, WEIGHTS_INDEX, list_weight_files
from lorimer.model.loading.tensor_checks import check_shapes
from lorimer.model.tokenizer import get_longest_context

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_HIGHEST_TEMPERATURE = 2
_TRANSFER_ROUTES = {
    "init": "/init_weight_transfer_engine",
    "start": "/start_weight_update",
    "update": "/update_weights",
    "finish": "/finish_weight_update",
    "shutdown": "/shutdown_weight_transfer_engine",
}
_PAUSE = "/pause?mode=abort&clear_cache=true"
_VARIABLES = {
    "VLLM_API_KEY": "",  # it is on loopback, and a user's key for some other vLLM would lock us out
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it compiles at the first request, which needs nvcc
}


class VllmBackend:
    """vLLM passes over missing tensors and unknown names, so all is checked against `layout` first.

    That is the layout of the model that vLLM started on. Adapters that must be renamed go to `scratch`.
    """

    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        longest_context: int,
        layout: ModelLayout,
        scratch: Path,
    ) -> None:
        self.longest_context = longest_context
        self._session = session
        self._url = url
        self._layout = layout
        self._scratch = scratch
        self._adapter_name: str | None = None
        self._cache_salt = uuid.uuid4().hex
        self._is_receiving = False

    async def complete(self, body: bytes) -> web.Response:
        ours = {"model": self._adapter_name or MODEL_NAME, "cache_salt": self._cache_salt}
        status, answer = await self._send("POST", "/v1/completions", orjson.dumps(orjson.loads(body) | ours))
        return web.Response(body=answer, status=status, content_type="application/json")

    async def interrupt(self) -> None:
        await self._post("/abort_requests")

    async def load(self, model: Path | None, adapter: Path | None) -> None:
        await self._drop_old_state()
        if model:
            await asyncio.to_thread(self._check_same_model, model)
            await self._post(_PAUSE)
            await self._post(
                "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(model)}}
            )
            await self._post("/resume")
        if adapter:
            folder = await asyncio.to_thread(self._under_vllms_names, adapter)
            name = uuid.uuid4().hex  # under an old name, vLLM would go on using what it has cached
            await self._post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
            self._adapter_name = name

    async def receive(self, stage: str, body: bytes) -> Any:
        if stage == "size":
            return orjson.loads(await self._call("GET", "/get_world_size"))
        if stage == "shutdown":
            await self._end_broken_transfer()
        if stage == "start":
            await self._drop_old_state()
            await self._post(_PAUSE)
            self._is_receiving = True
        await self._post(_TRANSFER_ROUTES[stage], orjson.loads(body))
        if stage == "finish":
            self._is_receiving = False
            await self._post("/resume")
        return {}

    def _check_same_model(self, folder: Path) -> None:
        problem = f"{folder} is another model than {self._layout.folder}, which vLLM started on"
        check_shapes(problem, _layout_for_vllm(folder).shapes_in_memory, self._layout.shapes_in_memory)

    def _under_vllms_names(self, adapter: Path) -> Path:
        from lorimer.model.adapters import prepare_adapter_for_vllm

        return prepare_adapter_for_vllm(adapter, self._layout, self._scratch)

    async def _drop_old_state(self) -> None:
        """Before new weights: cached prefixes, any adapter, and any transfer that was left half done."""
        self._cache_salt = uuid.uuid4().hex
        await self._end_broken_transfer()
        name = self._adapter_name
        if name:
            self._adapter_name = None
            await self._post("/v1/unload_lora_adapter", {"lora_name": name})

    async def _end_broken_transfer(self) -> None:
        """vLLM would refuse any other. It has ended this one itself if it saw it fail."""
        if self._is_receiving:
            await self._send("POST", _TRANSFER_ROUTES["finish"], b"{}")
            await self._post("/resume")
            self._is_receiving = False

    async def _post(self, route: str, body: object = None) -> None:
        await self._call("POST", route, orjson.dumps(body or {}))

    async def _call(self, method: str, route: str, body: bytes | None = None) -> bytes:
        status, answer = await self._send(method, route, body)
        if status != 200:
            raise InfrastructureError(
                f"vLLM answered {route} with {status}: {answer[:300].decode(errors='replace')}"
            )
        return answer

    async def _send(self, method: str, route: str, body: bytes | None = None) -> tuple[int, bytes]:
        try:
            async with self._session.request(method, self._url + route, data=body) as answer:
                return answer.status, await answer.read()
        except aiohttp.ClientError as error:
            raise InfrastructureError(f"vLLM did not answer: {error}") from error


def _layout_for_vllm(folder: Path) -> ModelLayout:
    """Without an index, vLLM loads every .safetensors file, where the trainer loads only the usual one."""
    layout = inspect_model_folder(folder)
    others = sorted(set(folder.glob("*.safetensors")) - set(list_weight_files(folder)))
    if others and not (folder / WEIGHTS_INDEX).is_file():
        raise InputError(f"vLLM would load {others[0]} together with {SINGLE_FILE}; move it elsewhere")
    return layout


def _serve_arguments(
    layout: ModelLayout, port: int, config: EngineConfig, options: BackendOptions, context: int
) -> list[str]:
    flags: dict[str, object] = {
        "--served-model-name": MODEL_NAME,
        "--host": "127.0.0.1",
        "--port": port,
        "--tensor-parallel-size": max(config.gpus, 1),
        "--max-model-len": context,
        "--gpu-memory-utilization": config.gpu_share,
        "--dtype": options.precision or "bfloat16",
        "--generation-config": "vllm",  # the model's own would narrow what is sampled
        "--logprobs-mode": "processed_logprobs",  # after temperature, as the trainer computes them
        # Beside Mistral's own files, vLLM would choose those, whose names are not the trainer's.
        "--config-format": "hf",
        "--load-format": "hf",
    }
    if not layout.config.architectures:
        flags["--hf-overrides"] = json.dumps({"architectures": [layout.architecture]})
    # A vision tower would take memory, and updates by NCCL may lack it. The access log has a line per reply.
    switches = ["--language-model-only", "--disable-uvicorn-access-log"]
    if options.lora_rank:
        flags["--max-lora-rank"] = min(rank for rank in _LORA_RANKS if rank >= options.lora_rank)
        switches.append("--enable-lora")
    else:
        flags["--weight-transfer-config"] = json.dumps({"backend": "nccl"})
    words = [str(word) for option in flags.items() for word in option]
    return ["serve", str(layout.folder), *words, *switches, *config.arguments]


@asynccontextmanager
async def run_vllm_backend(
    folder: Path, config: EngineConfig, options: BackendOptions
) -> AsyncIterator[VllmBackend]:
    """If vLLM ends by itself, so does the block, with an error."""
    if options.temperature > _HIGHEST_TEMPERATURE:
        raise InputError(f"episode.temperature: vLLM samples at temperatures up to {_HIGHEST_TEMPERATURE}")
    layout = _layout_for_vllm(folder)
    context = options.clamp_context(get_longest_context(layout.config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # vLLM drops one after 5 s
        headers={"content-type": "application/json"},
        timeout=aiohttp.ClientTimeout(total=None),
    )
    arguments = _serve_arguments(layout, port, config, options, context)
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        async with session, vllm_process(arguments, _VARIABLES) as process, task_group() as group:
            watching = group.create_task(_fail_when_it_ends(process))
            while not await _is_healthy(session, url):
                await asyncio.sleep(0.5)
            process.forget_errors()
            yield VllmBackend(session, url, context, layout, Path(scratch))
            watching.cancel()


async def _fail_when_it_ends(process: VllmProcess) -> None:
    raise InfrastructureError(await process.wait_for_end())


async def _is_healthy(session: aiohttp.ClientSession, url: str) -> bool:
    with suppress(aiohttp.ClientError):
        async with session.get(f"{url}/health") as answer:
            return answer.ok
    return False
