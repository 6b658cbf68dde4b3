"""Parsing an episode's requests. Each repeats the last and adds a little, and only that is parsed."""

from typing import Any

import msgspec
import orjson

from lorimer.gateway.apis.fields import Fields

_UNPARSED_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
# A larger body holds images or too much text, which are not worth keeping.
_LARGEST_KEPT = 4 << 20


class BodyReader:
    def __init__(self) -> None:
        self._last: dict[str, tuple[bytes, Any]] = {}

    def read(self, data: bytes) -> Fields:
        if len(data) > _LARGEST_KEPT:
            return Fields.parse(data)
        try:
            texts = {name: bytes(raw) for name, raw in _UNPARSED_FIELDS.decode(data).items()}
            self._last = {name: (text, self._value(name, text)) for name, text in texts.items()}
        except (ValueError, RecursionError, msgspec.MsgspecError):
            return Fields.parse(data)  # which mends what it can, and names the rest
        return Fields({name: value for name, (_, value) in self._last.items()})

    def _value(self, name: str, text: bytes) -> Any:
        last_text, last_value = self._last.get(name, (b"", None))
        if text == last_text:
            return last_value
        # The last array's closing bracket has become a comma.
        end = len(last_text) - 1
        if isinstance(last_value, list) and text.startswith(last_text[:end]) and text[end : end + 1] == b",":
            return last_value + orjson.loads(b"[" + text[end + 1 :])
        return orjson.loads(text)
