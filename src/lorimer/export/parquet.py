"""This module writes Parquet: one row for each episode, with its model calls as a tree."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from lorimer.export.episodes import ExportedEpisode
from lorimer.store.batches.columns import CALLS_TYPE, describe_calls
from lorimer.store.batches.parts import group_rows


def _make_pairs_type(value_type: pa.DataType) -> pa.DataType:
    """Return the type for a dict. Hugging Face's `datasets` cannot open a file that has Arrow's own maps."""
    return pa.list_(pa.struct({"key": pa.string(), "value": value_type}))


_ROW_GROUP_BYTES = 32 << 20
_TOOL_CALL_FIELDS = {"id": pa.string(), "name": pa.string(), "arguments": pa.string()}
_MESSAGE_FIELDS = {
    "role": pa.string(),
    "text": pa.string(),
    "reasoning": pa.string(),
    "tool_calls": pa.list_(pa.struct(_TOOL_CALL_FIELDS)),
    "answers": pa.string(),
    "call": pa.int32(),
    "truncated": pa.bool_(),
    "images": pa.list_(pa.string()),
}
_SCORE_FIELDS = {
    "value": pa.float64(),
    "parts": _make_pairs_type(pa.float64()),
    "explanation": pa.string(),
    "weight": pa.float64(),
}
_EVIDENCE_FIELDS = {
    "problem": pa.string(),
    "output": pa.string(),
    "tests": _make_pairs_type(pa.string()),
    "tests_left_out": pa.int32(),
    "parts": _make_pairs_type(pa.float64()),
    "diff": pa.string(),
    "scores": _make_pairs_type(pa.struct(_SCORE_FIELDS)),
    "task": _make_pairs_type(pa.string()),
    "harness_output": pa.string(),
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
    "calls": CALLS_TYPE,
    "transcript": pa.list_(pa.struct(_MESSAGE_FIELDS)),
    "evidence": pa.struct(_EVIDENCE_FIELDS),
    "parts": _make_pairs_type(pa.float64()),
    "unseen_images": pa.int32(),
}


def write_parquet(episodes: Iterable[ExportedEpisode], model: str, file: Path) -> None:
    """Write a few episodes at a time, so that not even one batch need fit in memory."""
    schema = pa.schema(_COLUMNS, metadata={"lorimer_format": "1", "model": model})
    rows = (pa.RecordBatch.from_pylist([_build_row(exported)], schema) for exported in episodes)
    # Dictionaries of token ids and logprobs would take much of the time, and save little.
    with ParquetWriter(file, schema, compression="zstd", use_dictionary=False) as writer:
        for rows_of_group in group_rows(rows, _ROW_GROUP_BYTES):
            writer.write_table(pa.Table.from_batches(rows_of_group))


def _build_row(exported: ExportedEpisode) -> dict[str, Any]:
    row = {
        **asdict(exported.source),
        "id": exported.id,
        "group": exported.group,
        **exported.outcome.model_dump(include={"task", "harness", "reward", "parts", "ending"}),
        "unseen_images": exported.outcome.unseen_images,
        "calls": describe_calls(exported.calls),
        **exported.texts.model_dump(exclude={"prompt_log"}),
    }
    for message in row["transcript"]:
        message.setdefault("images", [])
        # A tool call's arguments have no fixed schema, so they are stored as JSON text.
        for call in message["tool_calls"]:
            call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)

    row["parts"] = _list_pairs(row["parts"])
    evidence = row["evidence"]
    if evidence:
        for score in evidence["scores"].values():
            score["parts"] = _list_pairs(score["parts"])
        for name in ("tests", "parts", "scores", "task"):
            evidence[name] = _list_pairs(evidence[name])
    return row


def _list_pairs(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": value} for key, value in values.items()]
