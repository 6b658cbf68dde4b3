"""The tool formats that model families were trained on.

transformers' `parse_response` needs a response template, which few checkpoints carry, and `renderers`
chooses by a model's name, which a fine-tuned folder has lost. These are chosen by the chat template.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lorimer.gateway.conversation import Tool, ToolCall
from lorimer.gateway.formats.base import Found, ToolFormat, named, read_json, read_value

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
# Where a tokenizer has these as tokens of their own, only the model and the template may use them.
MARKERS = (
    *(f"<{slash}{tag}>" for tag in ("tool_call", "arg_key", "arg_value", "think") for slash in ("", "/")),
    *("<tool_response>", "</tool_response>", "<|python_tag|>"),
)
# JSON has no < outside its strings. A \ there ends it too, so no text is read from more than two openings.
_JSON_TO_CLOSE = re.compile(rf'((?:[^"<\\]++|"(?:[^"\\]++|\\.)*+")*+){_CLOSE}')


class QwenJson:
    """Qwen 2.5 and 3, Hermes."""

    name = "hermes"

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        return f"{_OPEN}\n{_json({'name': call.name, 'arguments': call.arguments})}\n{_CLOSE}"

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[Found]:
        for opening in re.finditer(rf"{_OPEN}\s*(?=\{{)", reply):
            rest = _JSON_TO_CLOSE.match(reply, opening.end())
            if rest and (call := _json_call(rest[1].rstrip())):
                yield (opening.start(), rest.end()), call


class QwenXml:
    """Qwen3-Coder and Qwen 3.5 onwards, Nemotron 3."""

    name = "qwen3_coder"

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        pairs = (
            f"<parameter={key}>\n{_bare(value)}\n</parameter>\n" for key, value in call.arguments.items()
        )
        return f"{_OPEN}\n<function={call.name}>\n{''.join(pairs)}</function>\n{_CLOSE}"

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[Found]:
        opening, closing = rf"{_OPEN}\s*<function=([^>\s]+)>", rf"</function>\s*{_CLOSE}"
        return _tagged_calls(reply, opening, r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", closing, tools)


@dataclass(frozen=True)
class Glm:
    """GLM 4.5 puts each tag on a line; from 4.7 on nothing separates them."""

    name: str
    gap: str

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        parts = [_OPEN + call.name]
        for key, value in call.arguments.items():
            parts += [f"<arg_key>{key}</arg_key>", f"<arg_value>{_bare(value)}</arg_value>"]
        return self.gap.join([*parts, _CLOSE])

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[Found]:
        pair = r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>"
        return _tagged_calls(reply, rf"{_OPEN}\s*([\w.:-]+)", pair, _CLOSE, tools)


class Llama:
    """Llama 3.1 to 3.3: bare JSON objects at the start of the reply."""

    name = "llama3_json"

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        return _json({"name": call.name, "parameters": call.arguments})

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[Found]:
        start = 0
        while opening := re.compile(r"[\s;]*+(<\|python_tag\|>)?\s*(?=\{)").match(reply, start):
            try:
                end = json.JSONDecoder().raw_decode(reply, opening.end())[1]
            except (ValueError, RecursionError):
                return
            if (call := _json_call(reply[opening.end() : end])) is None:
                return
            yield (start, end), call
            start = end


NATIVE_FORMATS: tuple[ToolFormat, ...] = (
    QwenJson(),
    QwenXml(),
    Glm("glm45", "\n"),
    Glm("glm47", ""),
    Llama(),
)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _json_call(text: str) -> ToolCall | None:
    value = read_json(text)
    if not isinstance(value, dict) or not isinstance(value.get("name"), str) or not value["name"]:
        return None
    arguments = value.get("arguments", value.get("parameters", {} if len(value) == 1 else None))
    arguments = read_json(arguments) if isinstance(arguments, str) else arguments
    return ToolCall(value["name"], arguments) if isinstance(arguments, dict) else None


def _tagged_calls(
    reply: str, opening: str, pair: str, closing: str, tools: Sequence[Tool]
) -> Iterator[Found]:
    """It stops at the first that is never closed, or each later one would be read to the end too."""
    opens, closes, position = re.compile(opening), re.compile(closing), 0
    while (first := opens.search(reply, position)) and (last := closes.search(reply, first.end())):
        position = last.end()
        if call := _tagged_call(first[1], reply[first.end() : last.start()], pair, tools):
            yield (first.start(), position), call


def _tagged_call(name: str, body: str, pair: str, tools: Sequence[Tool]) -> ToolCall | None:
    tool, next_pair = named(name, tools), re.compile(rf"\s*+{pair}", re.S)
    arguments, position = {}, 0
    while found := next_pair.match(body, position):
        arguments[found[1]], position = read_value(found[2], tool, found[1]), found.end()
    return None if body[position:].strip() else ToolCall(name, arguments)
