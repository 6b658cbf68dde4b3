"""This module compresses bulky data that the page embeds for its script.

The data is base64, so no text from a task or a model can close the element that holds it.
"""

import base64
import json
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

_COMPRESSION_LEVEL = 5
_MIN_SHARED_CHARACTERS = 80


@dataclass(frozen=True)
class EmbeddedList:
    """An embedded list holds the first `kept` of `total` items, as compressed JSON in base64."""

    text: str
    kept: int
    total: int


def share_repeated_texts(items: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keep each long text that several items hold only in the first, so the list can still be cut anywhere.

    Browsers can only inflate zlib, which sees no repeat that is over 32 KB away, as a harness's prompt is.
    A text moves to its first item's `shared_texts`, and `{"$text": N}` stands for the Nth of all those.
    """
    counts: Counter[str] = Counter()
    _replace_long_texts(items, lambda text: counts.update([text]))
    numbers: dict[str, int] = {}
    new_texts: list[str] = []

    def refer_to(text: str) -> object:
        if counts[text] == 1:
            return text
        if text not in numbers:
            numbers[text] = len(numbers)
            new_texts.append(text)
        return {"$text": numbers[text]}

    shared = []
    for item in items:
        shared.append(_replace_long_texts(item, refer_to) | {"shared_texts": new_texts.copy()})
        new_texts.clear()
    return shared


def _replace_long_texts(value: Any, replace: Callable[[str], object]) -> Any:
    if isinstance(value, str):
        return replace(value) if len(value) >= _MIN_SHARED_CHARACTERS else value
    if isinstance(value, dict):
        return {key: _replace_long_texts(item, replace) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_long_texts(item, replace) for item in value]
    return value


def embed_list(items: Sequence[object], max_bytes: int) -> EmbeddedList:
    """Encode as many of the first items as fit in `max_bytes`."""
    kept = len(items)
    while True:
        data = json.dumps(items[:kept], separators=(",", ":")).encode()
        text = base64.b64encode(zlib.compress(data, _COMPRESSION_LEVEL)).decode()
        if len(text) <= max_bytes or not kept:
            return EmbeddedList(text, kept, len(items))
        kept = int(kept * 0.95 * max_bytes / len(text))
