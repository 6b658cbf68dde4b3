"""This module runs vLLM 0.32 in a process of its own, as a model server's backend."""

import asyncio
import re
import socket
import sys
import tempfile
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import orjson
from aiohttp import web

from lorimer.core.concurrency import task_group
from lorimer.core.errors import InfrastructureError, InputError
from lorimer.inference.cache_size import CacheSize, parse_cache_size
from lorimer.inference.engine import MODEL_NAME
from lorimer.inference.images import IMAGES_FIELD
from lorimer.inference.routing import START_FIELD
from lorimer.inference.server.vllm_command import build_serve_arguments, build_variables
from lorimer.inference.server.vllm_hangs import raise_on_hang
from lorimer.inference.server.vllm_images import ROUTE, VllmImages
from lorimer.inference.server.vllm_process import VllmProcess, run_vllm
from lorimer.inference.settings import BackendOptions, EngineConfig
from lorimer.metrics.engine import pass_on_vllm_metrics
from lorimer.model.images.processor import load_image_processor
from lorimer.model.loading.layout import ModelLayout, inspect_model_folder
from lorimer.model.loading.source import SINGLE_FILE, WEIGHTS_INDEX, list_weight_files
from lorimer.model.loading.tensor_checks import check_shapes
from lorimer.model.rope_scaling import find_longest_scaled_context
from lorimer.model.routers import find_routers
from lorimer.model.tokenizer import load_tokenizer

_MAX_TEMPERATURE = 2
_TRANSFER_ROUTES = {
    "init": "/init_weight_transfer_engine",
    "start": "/start_weight_update",
    "update": "/update_weights",
    "finish": "/finish_weight_update",
    "shutdown": "/shutdown_weight_transfer_engine",
}
_PAUSE_ROUTE = "/pause?mode=abort&clear_cache=true"
# vLLM uses one of these names whenever it refuses to return the experts' routing.
_ROUTING_REFUSAL = re.compile("AuxOutput|routed-experts", re.IGNORECASE)


class VllmBackend:
    """A VllmBackend passes requests on to a vLLM server on loopback.

    vLLM silently skips missing tensors and unknown names. So new weights are first checked against `layout`,
    which describes the model that vLLM started on. Adapters whose tensors must be renamed go to `scratch`.
    It has `images` if vLLM was started with its vision encoder.
    """

    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        longest_context: int,
        layout: ModelLayout,
        scratch: Path,
        images: VllmImages | None = None,
    ) -> None:
        self.takes_images = images is not None
        self._images = images
        self.longest_context = longest_context
        self.cache_size: CacheSize | None = None
        self._session = session
        self._url = url
        self._layout = layout
        self._scratch = scratch
        self._adapter_name: str | None = None
        # vLLM reuses a cached prefix only for the same salt, so each weight version gets a new one.
        self._cache_salt = uuid.uuid4().hex
        self._is_receiving = False
        self._completions_in_flight = 0

    def has_requests(self) -> bool:
        return self._completions_in_flight > 0

    async def complete(self, body: bytes) -> web.Response:
        overrides = {"model": self._adapter_name or MODEL_NAME, "cache_salt": self._cache_salt}
        fields = orjson.loads(body) | overrides
        if isinstance(fields.get("prompt"), list):
            # Otherwise a caller that wants no routing would get that of its whole prompt.
            fields.setdefault(START_FIELD, len(fields["prompt"]))
        self._completions_in_flight += 1
        try:
            if not fields.get(IMAGES_FIELD):
                status, answer = await self._send("POST", "/v1/completions", orjson.dumps(fields))
            elif self._images:
                status, answer = await self._images.complete(fields, partial(self._send, "POST", ROUTE))
            else:
                raise InputError("this server takes no images")
        finally:
            self._completions_in_flight -= 1
        return web.Response(body=answer, status=status, content_type="application/json")

    async def read_cache_size(self) -> None:
        """Ask vLLM how large a prefix cache it has made of the memory that it found."""
        _, metrics = await self._send("GET", "/metrics")
        self.cache_size = parse_cache_size(metrics.decode(), self.longest_context)

    async def score(self, tokens: list[int]) -> list[float]:
        request = {
            "model": self._adapter_name or MODEL_NAME,
            "cache_salt": self._cache_salt,  # vLLM reads no cached prefix for this request, but writes one.
            "prompt": tokens,
            "prompt_logprobs": 0,
            "max_tokens": 1,
            "temperature": 0,
            START_FIELD: len(tokens),
        }
        answer = await self._send_and_check("POST", "/v1/completions", orjson.dumps(request))
        candidates = orjson.loads(answer)["choices"][0]["prompt_logprobs"]
        return [
            by_token[str(token)]["logprob"]
            for token, by_token in zip(tokens[1:], candidates[1:], strict=True)
        ]

    async def erase_weights(self) -> None:
        await self._post("/weight_checker", {"action": "reset"})

    async def interrupt(self) -> None:
        await self._post("/abort_requests")

    async def load(self, model: Path | None, adapter: Path | None) -> None:
        await self._drop_old_state()
        if model:
            await asyncio.to_thread(self._check_same_model, model)
            await self._post(_PAUSE_ROUTE)
            await self._post(
                "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(model)}}
            )
            await self._post("/resume")

        if adapter:
            folder = await asyncio.to_thread(self._prepare_adapter, adapter)
            name = uuid.uuid4().hex  # Under an old name, vLLM would go on using what it has cached.
            await self._post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
            self._adapter_name = name

    async def run_transfer_phase(self, phase: str, body: bytes) -> Any:
        if phase == "size":
            return orjson.loads(await self._send_and_check("GET", "/get_world_size"))
        if phase == "shutdown":
            await self._end_unfinished_transfer()
        if phase == "start":
            await self._drop_old_state()
            await self._post(_PAUSE_ROUTE)
            self._is_receiving = True

        await self._post(_TRANSFER_ROUTES[phase], orjson.loads(body))
        if phase == "finish":
            self._is_receiving = False
            await self._post("/resume")
        return {}

    def _check_same_model(self, folder: Path) -> None:
        problem = f"{folder} is another model than {self._layout.folder}, which vLLM started on"
        check_shapes(problem, _inspect_for_vllm(folder).shapes_in_memory, self._layout.shapes_in_memory)

    def _prepare_adapter(self, adapter: Path) -> Path:
        from lorimer.model.adapters import prepare_adapter_for_vllm

        return prepare_adapter_for_vllm(adapter, self._layout, self._scratch)

    async def _drop_old_state(self) -> None:
        """Prepare for new weights: drop cached prefixes, any adapter, and any transfer left half done."""
        self._cache_salt = uuid.uuid4().hex
        await self._end_unfinished_transfer()
        name = self._adapter_name
        if name:
            self._adapter_name = None
            await self._post("/v1/unload_lora_adapter", {"lora_name": name})

    async def _end_unfinished_transfer(self) -> None:
        """End a transfer that was left open, because vLLM would refuse any other.

        The answer is not checked: vLLM has already ended the transfer itself if it saw it fail.
        """
        if self._is_receiving:
            await self._send("POST", _TRANSFER_ROUTES["finish"], b"{}")
            await self._post("/resume")
            self._is_receiving = False

    async def _post(self, route: str, body: object = None) -> None:
        await self._send_and_check("POST", route, orjson.dumps(body or {}))

    async def _send_and_check(self, method: str, route: str, body: bytes | None = None) -> bytes:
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


def _inspect_for_vllm(folder: Path) -> ModelLayout:
    """Return a model's layout, after checking that vLLM would load the same files as the trainer.

    Without an index, vLLM loads every .safetensors file, where the trainer loads only the usual one.
    """
    layout = inspect_model_folder(folder)
    extra_files = sorted(set(folder.glob("*.safetensors")) - set(list_weight_files(folder)))
    if extra_files and not (folder / WEIGHTS_INDEX).is_file():
        raise InputError(f"vLLM would load {extra_files[0]} together with {SINGLE_FILE}; move it elsewhere")
    return layout


@asynccontextmanager
async def run_vllm_backend(
    folder: Path, config: EngineConfig, options: BackendOptions
) -> AsyncIterator[VllmBackend]:
    """Start vLLM, and yield a backend once it is ready. If vLLM exits or hangs, the block raises."""
    if options.temperature > _MAX_TEMPERATURE:
        raise InputError(f"episode.temperature: vLLM samples at temperatures up to {_MAX_TEMPERATURE}")
    layout = _inspect_for_vllm(folder)
    if not find_routers(layout):
        options = replace(options, returns_routing=False)

    async with AsyncExitStack() as stack:
        try:
            backend = await stack.enter_async_context(_start_vllm(layout, config, options))
        except InfrastructureError as error:
            # Only vLLM knows whether its kernels for this GPU, and the user's arguments, allow routing.
            if not (options.returns_routing and _ROUTING_REFUSAL.search(str(error))):
                raise
            print(
                f"vLLM cannot return the experts' routing, so it starts again without. {error}",
                file=sys.stderr,
            )
            options = replace(options, returns_routing=False)
            backend = await stack.enter_async_context(_start_vllm(layout, config, options))
        yield backend


@asynccontextmanager
async def _start_vllm(
    layout: ModelLayout, config: EngineConfig, options: BackendOptions
) -> AsyncIterator[VllmBackend]:
    context_tokens = options.clamp_context(find_longest_scaled_context(layout.config))

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # vLLM drops idle ones at 5 s.
        headers={"content-type": "application/json"},
        timeout=aiohttp.ClientTimeout(total=None),
    )

    images = _prepare_for_images(layout, config, options)
    if images is None:
        options = replace(options, max_images=0)
    arguments = build_serve_arguments(layout, port, config, options, context_tokens)
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        async with session, run_vllm(arguments, build_variables()) as process, task_group() as group:
            exit_watcher = group.create_task(_raise_on_exit(process))
            while not await _is_healthy(session, url):
                await asyncio.sleep(0.5)
            process.forget_errors()
            backend = VllmBackend(session, url, context_tokens, layout, Path(scratch), images)
            await backend.read_cache_size()
            hang_watcher = group.create_task(raise_on_hang(session, url, backend.has_requests))
            with pass_on_vllm_metrics(url):
                yield backend
            exit_watcher.cancel()
            hang_watcher.cancel()


def _prepare_for_images(
    layout: ModelLayout, config: EngineConfig, options: BackendOptions
) -> VllmImages | None:
    if not options.max_images:
        return None
    processor = load_image_processor(layout.folder, load_tokenizer(layout.folder))
    return VllmImages(processor, options.precision or "bfloat16", config.arguments) if processor else None


async def _raise_on_exit(process: VllmProcess) -> None:
    raise InfrastructureError(await process.wait_for_end())


async def _is_healthy(session: aiohttp.ClientSession, url: str) -> bool:
    with suppress(aiohttp.ClientError):
        async with session.get(f"{url}/health") as answer:
            return answer.ok
    return False
