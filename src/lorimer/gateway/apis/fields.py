"""Reading a request's JSON, so that every mistake in it is named by its path."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import takewhile
from typing import Any, TypeVar

import orjson

from lorimer.gateway.formats.base import fits_in_a_response, read_json

T = TypeVar("T")
# For each way of reading a list: the items that it read last time, and the results.
Memo = dict[Callable[..., Any], tuple[list[Any], list[Any]]]

_LONGEST_LIST = 20_000
_MOST_STOPS = 64
_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "an array", dict: "an object"}
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("audio", "input_audio"), "audio"),
    **dict.fromkeys(("document", "file", "input_file"), "file"),
}


class BadRequest(Exception):
    def __init__(self, param: str | None, problem: str) -> None:
        super().__init__(f"{param}: {problem}" if param else problem)
        self.param = param


class Fields:
    """One JSON object. A null counts as absent. `ignored` collects what the gateway cannot honour."""

    __slots__ = ("_path", "ignored", "values")

    def __init__(self, values: Any, path: str = "", ignored: list[str] | None = None) -> None:
        if not isinstance(values, dict):
            raise BadRequest(path[:-1] or None, "expected a JSON object")
        self.values: dict[str, Any] = values
        self.ignored = [] if ignored is None else ignored
        self._path = path

    @classmethod
    def parse(cls, data: bytes) -> "Fields":
        try:
            try:
                values = orjson.loads(data)
            except orjson.JSONDecodeError:
                # A JavaScript harness that cuts an emoji in half sends a lone surrogate.
                values = orjson.loads(
                    json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace")
                )
        except (ValueError, RecursionError) as error:
            raise BadRequest(None, f"the body is not valid JSON: {error}") from error
        return cls(values)

    def get(self, name: str, kind: type[T]) -> T | None:
        value = self.values.get(name)
        if value is not None and type(value) is not kind:
            raise self.mistake(name, f"expected {_KINDS[kind]}")
        return value

    def need(self, name: str, kind: type[T]) -> T:
        value = self.get(name, kind)
        if value is None:
            raise self.mistake(name, "this field is required")
        return value

    def choice(self, name: str, allowed: Collection[str]) -> str:
        value = self.need(name, str)
        if value not in allowed:
            raise self.mistake(name, f"expected one of {', '.join(allowed)}, not {value[:40]!r}")
        return value

    def count(self, name: str) -> int | None:
        value = self.get(name, int)
        if value is not None and value < 1:
            raise self.mistake(name, "expected at least 1")
        return value

    def child(self, name: str) -> "Fields":
        return Fields(self.get(name, dict) or {}, f"{self._path}{name}.", self.ignored)

    def children(self, name: str) -> Iterator["Fields"]:
        items = enumerate(self._items(name))
        return (Fields(item, f"{self._path}{name}.{at}.", self.ignored) for at, item in items)

    def read_each(self, name: str, read: Callable[["Fields"], T], memo: Memo) -> list[T]:
        """Each request repeats the history, so its unchanged start is not read again."""
        items = self._items(name)
        last_items, last_results = memo.get(read, ([], []))
        unchanged = (item is last or item == last for item, last in zip(items, last_items, strict=False))
        try:
            results = last_results[: sum(takewhile(bool, unchanged))]
        except RecursionError:  # orjson reads deeper nesting than Python compares
            results = []
        reusable = len(items)
        for at in range(len(results), len(items)):
            fields = Fields(items[at], f"{self._path}{name}.{at}.")
            results.append(read(fields))
            if fields.ignored:  # it is reported each time, and may be a large image
                self.ignored += fields.ignored
                reusable = min(reusable, at)
        memo[read] = items[:reusable], results[:reusable]
        return results

    def tree(self, name: str) -> dict[str, Any]:
        """An object that is passed on whole, such as a schema."""
        value = self.get(name, dict) or {}
        if not fits_in_a_response(value):
            raise self.mistake(name, "it is nested too deeply")
        return value

    def arguments(self, name: str) -> Mapping[str, Any]:
        """A call's arguments, which come as JSON text. A model wrote that text, so it may be anything."""
        if isinstance(self.values.get(name), dict):
            return self.tree(name)
        text = self.get(name, str) or "{}"
        value = read_json(text)
        return value if isinstance(value, dict) else {"input": text}

    def stops(self, name: str) -> tuple[str, ...]:
        value = self.values.get(name)
        stops = [value] if isinstance(value, str) else self.get(name, list) or []
        if len(stops) > _MOST_STOPS or not all(isinstance(stop, str) for stop in stops):
            raise self.mistake(name, f"expected at most {_MOST_STOPS} strings")
        return tuple(filter(None, stops))

    def text(self, name: str) -> str:
        """A string, or parts, which read the same as the string would."""
        value = self.values.get(name)
        if isinstance(value, str):
            return value
        if value is not None and not isinstance(value, list):
            raise self.mistake(name, "expected a string or an array")
        return "\n".join(filter(None, (part.as_text() for part in self.children(name))))

    def as_text(self) -> str:
        kind = self.need("type", str)
        if kind in _TEXT_PARTS:
            return self.need("text", str)
        if kind == "refusal":
            return self.need("refusal", str)
        if kind == "tool_reference":
            return f"[tool available: {self.need('tool_name', str)}]"
        if kind == "document" and self.child("source").get("type", str) == "text":
            return self.child("source").need("data", str)
        self.ignored.append(_MEDIA.get(kind, "content"))
        return f"[{_MEDIA.get(kind, 'content')} omitted: this model reads text only]"

    def ignore(self, name: str, *harmless: Any) -> None:
        if self.values.get(name) not in (None, *harmless):
            self.ignored.append(self._path + name)

    def ignore_sampling(self) -> None:
        for name in ("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty"):
            self.ignore(name)

    def mistake(self, name: str, problem: str) -> BadRequest:
        return BadRequest(self._path + name, problem)

    def _items(self, name: str) -> list[Any]:
        items = self.get(name, list) or []
        if len(items) > _LONGEST_LIST:
            raise self.mistake(name, f"expected at most {_LONGEST_LIST} items")
        return items
