"""The token ids of an episode's calls, in four bytes each."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from lorimer.core.records import Call
from lorimer.gateway.conversation import Message
from lorimer.inference.engine import Generation

_TOKEN: Final = "i"
_CHUNK_BYTES = 2048


@dataclass(frozen=True, slots=True)
class _Turn:
    parent: int | None
    added: tuple[bytes, ...]
    completion: bytes
    logprobs: "array[float]"
    versions: bytes
    reply: Message


class Turns:
    """Equal chunks are kept once, so branches that start alike share that start."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._chunks: dict[bytes, bytes] = {}

    def add(self, parent: int | None, added: Sequence[int], generation: Generation, reply: Message) -> int:
        data = array(_TOKEN, added).tobytes()
        chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
        shared = tuple(self._chunks.setdefault(chunk, chunk) for chunk in chunks)
        completion = array(_TOKEN, generation.tokens).tobytes()
        logprobs, versions = array("d", generation.logprobs), array(_TOKEN, generation.versions).tobytes()
        self._turns.append(_Turn(parent, shared, completion, logprobs, versions, reply))
        return len(self._turns) - 1

    def through(self, call: int | None) -> "array[int]":
        """That call's prompt and completion."""
        pieces: list[bytes] = []
        while call is not None:
            turn = self._turns[call]
            pieces += [turn.completion, *reversed(turn.added)]
            call = turn.parent
        return array(_TOKEN, b"".join(reversed(pieces)))

    def last_token(self, call: int) -> int:
        return memoryview(self._turns[call].completion).cast(_TOKEN)[-1]

    def reply(self, call: int) -> Message:
        return self._turns[call].reply

    def calls(self) -> list[Call]:
        return [
            Call(
                parent=turn.parent,
                added_token_ids=_tokens(turn.added),
                completion_token_ids=_tokens([turn.completion]),
                logprobs=turn.logprobs.tolist(),
                versions=_tokens([turn.versions]),
                truncated=turn.reply.truncated,
            )
            for turn in self._turns
        ]


def _tokens(pieces: Sequence[bytes]) -> list[int]:
    return array(_TOKEN, b"".join(pieces)).tolist()
