"""Parquet: one row for each episode, with its calls as a tree."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from lorimer.export.episodes import ExportedEpisode

_TEXT, _WHOLE, _NUMBER = pa.string(), pa.int32(), pa.float64()
_CALL = {
    "parent": _WHOLE,
    "added_token_ids": pa.list_(_WHOLE),
    "completion_token_ids": pa.list_(_WHOLE),
    "logprobs": pa.list_(_NUMBER),
    "versions": pa.list_(_WHOLE),
    "truncated": pa.bool_(),
}
_UTTERANCE = {
    **dict.fromkeys(("role", "text", "reasoning"), _TEXT),
    "tool_calls": pa.list_(pa.struct(dict.fromkeys(("id", "name", "arguments"), _TEXT))),
    "answers": _TEXT,
    "call": _WHOLE,
    "truncated": pa.bool_(),
}
_EVIDENCE = {
    "problem": _TEXT,
    "output": _TEXT,
    "tests": pa.map_(_TEXT, _TEXT),
    "tests_left_out": _WHOLE,
    "parts": pa.map_(_TEXT, _NUMBER),
    "diff": _TEXT,
}
_COLUMNS = {
    **dict.fromkeys(("id", "kind", "checkpoint"), _TEXT),
    **dict.fromkeys(("round", "step", "group"), _WHOLE),
    **dict.fromkeys(("task", "harness"), _TEXT),
    "reward": _NUMBER,
    "ending": _TEXT,
    "calls": pa.list_(pa.struct(_CALL)),
    "transcript": pa.list_(pa.struct(_UTTERANCE)),
    "evidence": pa.struct(_EVIDENCE),
}


def write_parquet(entries: Iterable[ExportedEpisode], model: str, file: Path) -> None:
    """A batch at a time, so a long run need not fit in memory."""
    schema = pa.schema(_COLUMNS, metadata={"lorimer_format": "1", "model": model})
    with ParquetWriter(file, schema, compression="zstd") as writer:
        for _, batch in groupby(entries, key=lambda entry: entry.source):
            writer.write_table(pa.Table.from_pylist(list(map(_row, batch)), schema))


def _row(entry: ExportedEpisode) -> dict[str, Any]:
    row = {**asdict(entry.source), "id": entry.id, "group": entry.group, **entry.episode.model_dump()}
    for said in row["transcript"]:
        for call in said["tool_calls"]:
            call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
    return row
