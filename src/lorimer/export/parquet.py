"""This module writes Parquet: one row for each episode, with its model calls as a tree."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from lorimer.export.episodes import ExportedEpisode

_CALL_FIELDS = {
    "parent": pa.int32(),
    "added_token_ids": pa.list_(pa.int32()),
    "completion_token_ids": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float64()),
    "versions": pa.list_(pa.int32()),
    "truncated": pa.bool_(),
}
_TOOL_CALL_FIELDS = {"id": pa.string(), "name": pa.string(), "arguments": pa.string()}
_MESSAGE_FIELDS = {
    "role": pa.string(),
    "text": pa.string(),
    "reasoning": pa.string(),
    "tool_calls": pa.list_(pa.struct(_TOOL_CALL_FIELDS)),
    "answers": pa.string(),
    "call": pa.int32(),
    "truncated": pa.bool_(),
}
_EVIDENCE_FIELDS = {
    "problem": pa.string(),
    "output": pa.string(),
    "tests": pa.map_(pa.string(), pa.string()),
    "tests_left_out": pa.int32(),
    "parts": pa.map_(pa.string(), pa.float64()),
    "diff": pa.string(),
}
_COLUMNS = {
    "id": pa.string(),
    "kind": pa.string(),
    "checkpoint": pa.string(),
    "round": pa.int32(),
    "step": pa.int32(),
    "group": pa.int32(),
    "task": pa.string(),
    "harness": pa.string(),
    "reward": pa.float64(),
    "ending": pa.string(),
    "calls": pa.list_(pa.struct(_CALL_FIELDS)),
    "transcript": pa.list_(pa.struct(_MESSAGE_FIELDS)),
    "evidence": pa.struct(_EVIDENCE_FIELDS),
}


def write_parquet(episodes: Iterable[ExportedEpisode], model: str, file: Path) -> None:
    """Write one batch at a time, so that a long run need not fit in memory."""
    schema = pa.schema(_COLUMNS, metadata={"lorimer_format": "1", "model": model})
    with ParquetWriter(file, schema, compression="zstd") as writer:
        for _, batch in groupby(episodes, key=lambda exported: exported.source):
            rows = [_build_row(exported) for exported in batch]
            writer.write_table(pa.Table.from_pylist(rows, schema))


def _build_row(exported: ExportedEpisode) -> dict[str, Any]:
    row = {
        **asdict(exported.source),
        "id": exported.id,
        "group": exported.group,
        **exported.episode.model_dump(),
    }
    # A tool call's arguments have no fixed schema, so they are stored as JSON text.
    for message in row["transcript"]:
        for call in message["tool_calls"]:
            call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
    return row
