"""Bulky data for the page's script. As base64, no text of a task's or a model's can end its element."""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Packed:
    text: str
    kept: int


def pack(items: Sequence[object], most_bytes: int) -> Packed:
    """As many of the first items as fit."""
    kept = len(items)
    while True:
        text = base64.b64encode(
            zlib.compress(json.dumps(items[:kept], separators=(",", ":")).encode(), 5)
        ).decode()
        if len(text) <= most_bytes or not kept:
            return Packed(text, kept)
        kept = int(kept * 0.95 * most_bytes / len(text))
