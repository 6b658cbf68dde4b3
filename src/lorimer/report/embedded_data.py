"""This module compresses bulky data that the page embeds for its script.

The data is base64, so no text from a task or a model can close the element that holds it.
"""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

_COMPRESSION_LEVEL = 5


@dataclass(frozen=True)
class EmbeddedList:
    """An embedded list holds the first `kept` of `total` items, as compressed JSON in base64."""

    text: str
    kept: int
    total: int


def embed_list(items: Sequence[object], max_bytes: int) -> EmbeddedList:
    """Encode as many of the first items as fit in `max_bytes`."""
    kept = len(items)
    while True:
        data = json.dumps(items[:kept], separators=(",", ":")).encode()
        text = base64.b64encode(zlib.compress(data, _COMPRESSION_LEVEL)).decode()
        if len(text) <= max_bytes or not kept:
            return EmbeddedList(text, kept, len(items))
        kept = int(kept * 0.95 * max_bytes / len(text))
