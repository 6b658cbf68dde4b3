"""This module converts an episode's calls, texts and routing to Arrow rows, and back."""

import json
import struct
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from lorimer.core.images import ImagePlace
from lorimer.core.records.calls import ModelCall
from lorimer.core.records.texts import EpisodeTexts
from lorimer.core.tokens import CallTokens

_IMAGE_FIELDS = {"name": pa.string(), "start": pa.int32(), "length": pa.int32(), "max_edge": pa.int32()}
_CALL_FIELDS = {
    "parent": pa.int32(),
    "added_token_ids": pa.list_(pa.int32()),
    "completion_token_ids": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float64()),
    "versions": pa.list_(pa.int32()),
    "truncated": pa.bool_(),
    "images": pa.list_(pa.struct(_IMAGE_FIELDS)),
}
CALLS_TYPE = pa.list_(pa.struct(_CALL_FIELDS))

_CALLS_SCHEMA = pa.schema({"calls": CALLS_TYPE})
# These are JSON, since a tool call's arguments have no schema and Arrow's strings refuse a lone surrogate.
_TEXTS_SCHEMA = pa.schema({"transcript": pa.string(), "evidence": pa.string(), "prompt_log": pa.string()})
_ROUTING_SCHEMA = pa.schema({"routing": pa.large_binary()})


@dataclass(frozen=True)
class ArrayCall:
    """An ArrayCall is a `ModelCall` with read-only arrays in place of its lists, and without its routing."""

    parent: int | None
    added_token_ids: NDArray[np.int32]
    completion_token_ids: NDArray[np.int32]
    logprobs: NDArray[np.float64]
    versions: NDArray[np.int32]
    truncated: bool | None
    images: Sequence[ImagePlace]

    @classmethod
    def from_model_call(cls, call: ModelCall) -> "ArrayCall":
        return cls(
            parent=call.parent,
            added_token_ids=_make_array(call.added_token_ids, "i"),
            completion_token_ids=_make_array(call.completion_token_ids, "i"),
            logprobs=_make_array(call.logprobs, "d"),
            versions=_make_array(call.versions, "i"),
            truncated=call.truncated,
            images=call.images,
        )

    def to_model_call(self, routing: bytes) -> ModelCall:
        return ModelCall(
            parent=self.parent,
            added_token_ids=self.added_token_ids.tolist(),
            completion_token_ids=self.completion_token_ids.tolist(),
            logprobs=self.logprobs.tolist(),
            versions=self.versions.tolist(),
            truncated=self.truncated,
            images=list(self.images),
            routing=routing,
        )


def describe_calls(calls: Sequence[CallTokens]) -> list[dict[str, Any]]:
    """Return the calls as a value that pyarrow converts to `CALLS_TYPE`."""
    return [
        {name: getattr(call, name) for name in _CALL_FIELDS} | {"images": list(map(asdict, call.images))}
        for call in calls
    ]


def encode_calls(calls: Sequence[ModelCall]) -> pa.RecordBatch:
    arrays = [ArrayCall.from_model_call(call) for call in calls]
    return pa.RecordBatch.from_pydict({"calls": [describe_calls(arrays)]}, _CALLS_SCHEMA)


def decode_calls(row: pa.RecordBatch) -> list[ArrayCall]:
    calls = row["calls"].flatten()
    columns = zip(
        calls.field("parent").to_pylist(),
        _split_lists(calls.field("added_token_ids")),
        _split_lists(calls.field("completion_token_ids")),
        _split_lists(calls.field("logprobs")),
        _split_lists(calls.field("versions")),
        calls.field("truncated").to_pylist(),
        ([ImagePlace(**image) for image in images] for images in calls.field("images").to_pylist()),
        strict=True,
    )
    return [ArrayCall(*fields) for fields in columns]


def encode_texts(texts: EpisodeTexts) -> pa.RecordBatch:
    values = texts.model_dump(mode="json")
    columns = {
        "transcript": [_encode_json(values["transcript"])],
        "evidence": [json.dumps(values["evidence"])],
        "prompt_log": [_encode_json(values["prompt_log"])],
    }
    return pa.RecordBatch.from_pydict(columns, _TEXTS_SCHEMA)


def decode_texts(row: pa.RecordBatch) -> EpisodeTexts:
    values = {name: json.loads(row[name][0].as_py()) for name in row.schema.names}
    return EpisodeTexts.model_validate(values)


def encode_routing(routing: Sequence[bytes]) -> pa.RecordBatch:
    """Return one row for each call of an episode."""
    return pa.RecordBatch.from_pydict({"routing": routing}, _ROUTING_SCHEMA)


def decode_routing(rows: pa.RecordBatch) -> list[bytes]:
    routing: list[bytes] = rows["routing"].to_pylist()
    return routing


def _encode_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # orjson refuses a lone surrogate, and a tool call with a huge integer.
        return json.dumps(value).encode()


def _make_array(values: Sequence[float], type_code: str) -> NDArray[Any]:
    # `struct` converts a list more than twice as fast as numpy or pyarrow does.
    return np.frombuffer(struct.Struct(f"{len(values)}{type_code}").pack(*values), type_code)


def _split_lists(lists: pa.ListArray) -> list[NDArray[Any]]:
    # `to_numpy` would do the same, but it imports pandas into every rank.
    values = np.from_dlpack(lists.values)
    return [values[start:stop] for start, stop in pairwise(lists.offsets.to_pylist())]
