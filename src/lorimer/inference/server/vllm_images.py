"""This module samples a reply to a prompt with images, by vLLM's route /inference/v1/generate.

Given image files, vLLM would resize them in its own way, and look for their places by token id. So it is
given the trainer's own pixel tensors, and their places. That route wants an image's placeholders to be
consecutive, so each tile goes as an image of its own.
"""

import asyncio
import base64
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import orjson
import torch

from lorimer.core.images import PromptImage
from lorimer.inference.images import IMAGES_FIELD, parse_images
from lorimer.inference.routing import ROUTING_FIELD, START_FIELD
from lorimer.model.images.processor import ImageProcessor, Tile

ROUTE = "/inference/v1/generate"
_SAMPLING_FIELDS = (
    *("max_tokens", "temperature", "seed", "stop_token_ids", "logprobs"),
    *("top_p", "top_k", "min_p", "repetition_penalty", START_FIELD),
)
# This is the type of msgpack extension in which vLLM takes a tensor's bytes.
_RAW_BYTES = 3
_MAX_REMEMBERED_IMAGES = 100_000
# With one of these arguments vLLM may keep no tensors, and would crash on an image that came without them.
_DISABLES_CACHE = re.compile(
    r"--mm-processor-cache-(type|gb[ =][0.]+( |$))|--data-parallel|--api-server-count|--config|(^| )-(dp|asc)"
)

# This function posts a body to the route, and returns the status and the answer.
Post = Callable[[bytes], Awaitable[tuple[int, bytes]]]


@dataclass(frozen=True)
class _Request:
    fields: dict[str, Any]
    images: Sequence[PromptImage]

    def identify(self, placed: PromptImage) -> str:
        """vLLM caches an encoder's output by this text. The salt keeps weight versions apart."""
        return f"{self.fields['cache_salt']}-{placed.place.name}-{placed.place.max_edge}"


class VllmImages:
    """VllmImages sends each image's tensors once. They are large, and vLLM keeps them in a cache.

    `arguments` are those that the user has added to `vllm serve`.
    """

    def __init__(self, processor: ImageProcessor, precision: str, arguments: Sequence[str]) -> None:
        self._vllm_has_cache = not _DISABLES_CACHE.search(" ".join(arguments).replace("_", "-"))
        self._processor = processor
        self._dtype: torch.dtype = getattr(torch, precision)
        self._sent: set[str] = set()

    async def complete(self, fields: dict[str, Any], post: Post) -> tuple[int, bytes]:
        """Take a request to /v1/completions that has images, and answer as that route would."""
        images = await asyncio.to_thread(
            parse_images, fields[IMAGES_FIELD], fields["prompt"], self._processor
        )
        request = _Request(fields, images)
        identities = set(map(request.identify, images))

        cached = identities & self._sent if self._vllm_has_cache else set()
        status, answer = await post(await asyncio.to_thread(self._encode, request, cached))
        if status >= 500 and cached:  # This is how vLLM says that it has dropped one from its cache.
            status, answer = await post(await asyncio.to_thread(self._encode, request, ()))
        if status != 200:
            return status, answer

        if len(self._sent) > _MAX_REMEMBERED_IMAGES:
            self._sent.clear()
        self._sent |= identities
        return status, _convert_answer(orjson.loads(answer))

    def _encode(self, request: _Request, cached: Collection[str]) -> bytes:
        hashes = []
        placeholders = []
        tensors: list[str | None] = []
        for placed in request.images:
            identity = request.identify(placed)
            spans = self._processor.lay_out(placed.image, placed.place.max_edge).list_tile_spans()
            hashes += [f"{identity}-{number}" for number in range(len(spans))]
            placeholders += [
                {"offset": placed.place.start + span.start, "length": len(span)} for span in spans
            ]
            if identity in cached:
                tensors += [None] * len(spans)
            else:
                tiles = self._processor.cut_into_tiles(placed.image, placed.place.max_edge)
                tensors += map(self._encode_tile, tiles)

        fields = request.fields
        body = {
            "model": fields["model"],
            "cache_salt": fields["cache_salt"],
            "token_ids": fields["prompt"],
            "sampling_params": {name: fields[name] for name in _SAMPLING_FIELDS if name in fields},
            "features": {
                "mm_hashes": {"image": hashes},
                "mm_placeholders": {"image": placeholders},
                "kwargs_data": {"image": tensors},
            },
        }
        return orjson.dumps(body)

    def _encode_tile(self, tile: Tile) -> str:
        """Return a tile as the fields that vLLM's class for this model reads, in vLLM's own encoding."""
        pixels = torch.from_numpy(np.ascontiguousarray(tile["pixel_values"])).to(self._dtype)
        if "image_grid_thw" in tile:
            fields = {
                "pixel_values": _describe_rows(pixels),
                "image_grid_thw": _describe_size(torch.from_numpy(tile["image_grid_thw"][0])),
            }
        else:
            fields = {
                "pixel_values": _describe_rows(pixels[0]),
                "pixel_attention_mask": _describe_rows(torch.ones_like(pixels[0, :, 0], dtype=torch.bool)),
                "num_patches": _describe_size(torch.tensor(1)),
            }
        return base64.b64encode(msgspec.msgpack.encode(fields)).decode()


def _describe_rows(tensor: torch.Tensor) -> dict[str, Any]:
    """Describe a tensor that vLLM concatenates with those of other images."""
    batching = {"slices": [[0, len(tensor), None]], "dim": 0, "keep_on_cpu": False}
    return {"data": _encode_tensor(tensor), "field": ["flat", batching]}


def _describe_size(tensor: torch.Tensor) -> dict[str, Any]:
    """Describe a tensor that vLLM stacks with those of other images, and reads on the host."""
    return {"data": _encode_tensor(tensor), "field": ["batched", {"keep_on_cpu": True}]}


def _encode_tensor(tensor: torch.Tensor) -> list[Any]:
    data = tensor.flatten().view(torch.uint8).numpy().tobytes()
    return [
        str(tensor.dtype).removeprefix("torch."),
        list(tensor.shape),
        msgspec.msgpack.Ext(_RAW_BYTES, data),
    ]


def _convert_answer(answer: dict[str, Any]) -> bytes:
    (choice,) = answer["choices"]
    entries = (choice.get("logprobs") or {}).get("content") or []
    converted = {
        "token_ids": choice["token_ids"] or [],
        "logprobs": {"token_logprobs": [entry["logprob"] for entry in entries]},
        "finish_reason": choice["finish_reason"],
        ROUTING_FIELD: choice.get(ROUTING_FIELD),
    }
    return orjson.dumps({"choices": [converted], "usage": answer.get("usage")})
