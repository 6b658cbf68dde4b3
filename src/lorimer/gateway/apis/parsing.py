"""This module reads the JSON of a request, and names each mistake in it by the path of its field."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import takewhile
from typing import Any, TypeVar

import msgspec
import orjson

from lorimer.gateway.formats.base import is_serializable, parse_json

T = TypeVar("T")

_MAX_LIST_ITEMS = 20_000
_MAX_STOP_SEQUENCES = 64
# A larger body holds images or too much text, which are not worth keeping in memory.
_MAX_CACHED_BODY_BYTES = 4 << 20
# This decoder splits a JSON object into its fields without parsing their values.
_FIELD_SPLITTER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_TYPE_NAMES = {str: "a string", int: "an integer", bool: "true or false", list: "an array", dict: "an object"}
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")


class BadRequest(Exception):
    """A request is malformed or unsupported. `param` is the path of the field at fault, if there is one."""

    def __init__(self, param: str | None, problem: str) -> None:
        super().__init__(f"{param}: {problem}" if param else problem)
        self.param = param


class Fields:
    """Fields gives type-checked access to one JSON object, in which a null counts as absent.

    `ignored` collects the names of what the gateway cannot honour. An object shares it with its children.
    """

    __slots__ = ("_path", "ignored", "values")

    def __init__(self, values: Any, path: str = "", ignored: list[str] | None = None) -> None:
        if not isinstance(values, dict):
            raise BadRequest(path.removesuffix(".") or None, "expected a JSON object")
        self.values: dict[str, Any] = values
        self.ignored = [] if ignored is None else ignored
        self._path = path

    @classmethod
    def parse(cls, data: bytes) -> "Fields":
        """Parse a JSON object, or raise BadRequest."""
        try:
            values = _load_leniently(data)
        except (ValueError, RecursionError) as error:
            raise BadRequest(None, f"the body is not valid JSON: {error}") from error
        return cls(values)

    def get(self, name: str, expected_type: type[T]) -> T | None:
        value = self.values.get(name)
        if value is not None and type(value) is not expected_type:
            raise self.make_error(name, f"expected {_TYPE_NAMES[expected_type]}")
        return value

    def require(self, name: str, expected_type: type[T]) -> T:
        value = self.get(name, expected_type)
        if value is None:
            raise self.make_error(name, "this field is required")
        return value

    def require_choice(self, name: str, allowed: Collection[str]) -> str:
        value = self.require(name, str)
        if value not in allowed:
            raise self.make_error(name, f"expected one of {', '.join(allowed)}, not {value[:40]!r}")
        return value

    def get_positive_int(self, name: str) -> int | None:
        value = self.get(name, int)
        if value is not None and value < 1:
            raise self.make_error(name, "expected at least 1")
        return value

    def get_child(self, name: str) -> "Fields":
        """Return a nested object, which is empty if the field is absent."""
        return Fields(self.get(name, dict) or {}, f"{self._path}{name}.", self.ignored)

    def iter_children(self, name: str) -> Iterator["Fields"]:
        """Iterate over the objects in an array."""
        items = enumerate(self._get_list(name))
        return (Fields(item, f"{self._path}{name}.{index}.", self.ignored) for index, item in items)

    def convert_items(self, name: str, convert: Callable[["Fields"], T], cache: "ParseCache") -> list[T]:
        """Convert each object in an array, reusing the last request's results for its unchanged start."""
        items = self._get_list(name)
        last_items, last_results = cache.conversions.get(convert, ([], []))
        results = last_results[: _count_equal_items(items, last_items)]

        reusable_count = len(items)
        for index in range(len(results), len(items)):
            item = Fields(items[index], f"{self._path}{name}.{index}.")
            results.append(convert(item))
            if item.ignored:
                # Do not cache it: it must be reported each time, and it may be a large file.
                self.ignored += item.ignored
                reusable_count = min(reusable_count, index)

        cache.conversions[convert] = (items[:reusable_count], results[:reusable_count])
        return results

    def get_object(self, name: str) -> dict[str, Any]:
        """Return an object that is passed on whole, such as a schema."""
        value = self.get(name, dict) or {}
        if not is_serializable(value):
            raise self.make_error(name, "it is nested too deeply")
        return value

    def get_arguments(self, name: str) -> Mapping[str, Any]:
        """Return a tool call's arguments, which come as JSON text.

        A model wrote that text, so it may be anything. Text that is no JSON object becomes one argument.
        """
        if isinstance(self.values.get(name), dict):
            return self.get_object(name)
        text = self.get(name, str) or "{}"
        value = parse_json(text)
        return value if isinstance(value, dict) else {"input": text}

    def get_stop_sequences(self, name: str) -> tuple[str, ...]:
        """Return the non-empty strings in a field that holds one string or an array of them."""
        value = self.values.get(name)
        stops = [value] if isinstance(value, str) else self.get(name, list) or []
        if len(stops) > _MAX_STOP_SEQUENCES or not all(isinstance(stop, str) for stop in stops):
            raise self.make_error(name, f"expected at most {_MAX_STOP_SEQUENCES} strings")
        return tuple(filter(None, stops))

    def ignore(self, name: str, *harmless_values: Any) -> None:
        """Note that a field is not honoured, unless it is absent or has one of the harmless values."""
        if self.values.get(name) not in (None, *harmless_values):
            self.ignored.append(self._path + name)

    def ignore_sampling_fields(self) -> None:
        for name in _SAMPLING_FIELDS:
            self.ignore(name)

    def make_error(self, name: str, problem: str) -> BadRequest:
        return BadRequest(self._path + name, problem)

    def _get_list(self, name: str) -> list[Any]:
        items = self.get(name, list) or []
        if len(items) > _MAX_LIST_ITEMS:
            raise self.make_error(name, f"expected at most {_MAX_LIST_ITEMS} items")
        return items


class ParseCache:
    """A ParseCache remembers a session's last request, so that only what the next one adds is parsed.

    Each request repeats the whole conversation. Parsing all of it again makes little difference at 9,000
    tokens (2.3 ms of CPU for a call, against 2.1 ms), but nearly doubles the cost at 110,000 (7.7 ms against
    4.2 ms). One event loop serves all episodes, so that cost limits the gateway's throughput.
    """

    def __init__(self) -> None:
        # For each conversion function: the items that it converted last time, and its results.
        self.conversions: dict[Callable[..., Any], tuple[list[Any], list[Any]]] = {}
        # For each top-level field of the last body: its JSON text and its value.
        self._last_fields: dict[str, tuple[bytes, Any]] = {}

    def parse_body(self, data: bytes) -> Fields:
        """Return what `Fields.parse` would, reusing the values of the last body where they are the same."""
        if len(data) > _MAX_CACHED_BODY_BYTES:
            return Fields.parse(data)
        try:
            texts = {name: bytes(raw) for name, raw in _FIELD_SPLITTER.decode(data).items()}
            self._last_fields = {name: (text, self._parse_field(name, text)) for name, text in texts.items()}
        except (ValueError, RecursionError, msgspec.MsgspecError):
            return Fields.parse(data)  # It repairs what it can, and reports the rest.
        return Fields({name: value for name, (_, value) in self._last_fields.items()})

    def _parse_field(self, name: str, text: bytes) -> Any:
        last_text, last_value = self._last_fields.get(name, (b"", None))
        if text == last_text:
            return last_value

        # When items are appended to an array, its closing bracket becomes a comma.
        bracket = len(last_text) - 1
        has_same_start = isinstance(last_value, list) and text.startswith(last_text[:bracket])
        if has_same_start and text[bracket : bracket + 1] == b",":
            return last_value + orjson.loads(b"[" + text[bracket + 1 :])
        return orjson.loads(text)


def _load_leniently(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        # A JavaScript harness that cuts an emoji in half sends a lone surrogate, which orjson rejects.
        repaired = json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace")
        return orjson.loads(repaired)


def _count_equal_items(items: list[Any], last_items: list[Any]) -> int:
    """Return the length of the start that two lists share."""
    matches = (item is last or item == last for item, last in zip(items, last_items, strict=False))
    try:
        return sum(takewhile(bool, matches))
    except RecursionError:  # orjson parses deeper nesting than Python can compare.
        return 0
