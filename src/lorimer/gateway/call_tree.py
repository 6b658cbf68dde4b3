"""This module keeps the token ids and images of an episode's model calls, while the episode runs."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from lorimer.core.images import Image, PromptImage
from lorimer.core.records.calls import ModelCall
from lorimer.gateway.conversation import Message
from lorimer.gateway.prompt_images import Rendered
from lorimer.gateway.routing import RoutingLog
from lorimer.inference.engine import Generation

_INT32: Final = "i"
_CHUNK_BYTES = 2048


@dataclass(frozen=True, slots=True)
class _PackedCall:
    parent: int | None
    new_token_chunks: tuple[bytes, ...]
    completion: bytes
    logprobs: "array[float]"
    weight_versions: bytes
    reply: Message
    new_images: Sequence[PromptImage]  # placed among the new tokens
    all_images: tuple[PromptImage, ...]  # placed in the whole prompt
    length: int  # of the whole prompt and the completion


class CallTree:
    """This tree stores the token ids of an episode's calls, in four bytes each.

    A call holds only the prompt tokens that follow its parent's reply. Those are kept in chunks, and equal
    chunks are kept once, so branches that start alike share the memory of that start.
    """

    def __init__(self) -> None:
        self._calls: list[_PackedCall] = []
        self._chunks: dict[bytes, bytes] = {}
        self._routing = RoutingLog()

    def add(self, parent: int | None, added: Rendered, generation: Generation, reply: Message) -> int:
        """Store a call, and return its index."""
        data = _pack(added.tokens)
        chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
        call = _PackedCall(
            parent=parent,
            new_token_chunks=tuple(self._chunks.setdefault(chunk, chunk) for chunk in chunks),
            completion=_pack(generation.tokens),
            logprobs=array("d", generation.logprobs),
            weight_versions=_pack(generation.versions),
            reply=reply,
            new_images=added.images,
            all_images=self.place_images(parent, added.images),
            length=self._measure(parent) + len(added.tokens) + len(generation.tokens),
        )
        self._routing.append(generation.routing)
        self._calls.append(call)
        return len(self._calls) - 1

    def build_sequence(self, index: int | None) -> "array[int]":
        """Return a call's whole prompt followed by its completion, or no tokens for None."""
        pieces_backwards: list[bytes] = []
        while index is not None:
            call = self._calls[index]
            pieces_backwards += [call.completion, *reversed(call.new_token_chunks)]
            index = call.parent
        return array(_INT32, b"".join(reversed(pieces_backwards)))

    def place_images(self, parent: int | None, new_images: Sequence[PromptImage]) -> tuple[PromptImage, ...]:
        """Return all the images of a prompt that adds these to its parent's, placed in the whole prompt."""
        inherited = () if parent is None else self._calls[parent].all_images
        return inherited + tuple(image.move(self._measure(parent)) for image in new_images)

    def count_images(self, index: int | None) -> int:
        return 0 if index is None else len(self._calls[index].all_images)

    def export_images(self) -> dict[str, Image]:
        return {placed.image.name: placed.image for call in self._calls for placed in call.new_images}

    def get_last_token(self, index: int) -> int:
        return memoryview(self._calls[index].completion).cast(_INT32)[-1]

    def get_reply(self, index: int) -> Message:
        return self._calls[index].reply

    def export_calls(self) -> list[ModelCall]:
        return [
            ModelCall(
                parent=call.parent,
                added_token_ids=_unpack(b"".join(call.new_token_chunks)),
                completion_token_ids=_unpack(call.completion),
                logprobs=call.logprobs.tolist(),
                versions=_unpack(call.weight_versions),
                truncated=call.reply.truncated,
                images=[placed.place for placed in call.new_images],
                routing=routing,
            )
            for call, routing in zip(self._calls, self._routing.read_all(), strict=True)
        ]

    def _measure(self, index: int | None) -> int:
        return 0 if index is None else self._calls[index].length


def _pack(numbers: Sequence[int]) -> bytes:
    return array(_INT32, numbers).tobytes()


def _unpack(data: bytes) -> list[int]:
    return array(_INT32, data).tolist()
