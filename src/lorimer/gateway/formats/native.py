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


class QwenJson:
    """Qwen 2.5 and 3, Hermes."""

    name = "hermes"

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        return f"{_OPEN}\n{_json({'name': call.name, 'arguments': call.arguments})}\n{_CLOSE}"

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[Found]:
        for opening in re.finditer(rf"{_OPEN}\s*(?=\{{)", reply):
            call, end = _json_call(reply, opening.end())
            if call and (closing := re.compile(rf"\s*{_CLOSE}").match(reply, end)):
                yield (opening.start(), closing.end()), call


class QwenXml:
    """Qwen3-Coder and Qwen 3.5 onwards, Nemotron 3."""

    name = "qwen3_coder"

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        pairs = (
            f"<parameter={key}>\n{_bare(value)}\n</parameter>\n" for key, value in call.arguments.items()
        )
        return f"{_OPEN}\n<function={call.name}>\n{''.join(pairs)}</function>\n{_CLOSE}"

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[Found]:
        for block in re.finditer(rf"{_OPEN}\s*<function=([^>\s]+)>(.*?)</function>\s*{_CLOSE}", reply, re.S):
            pair = r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"
            if call := _tagged_call(block[1], block[2], pair, tools):
                yield block.span(), call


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
        for block in re.finditer(rf"{_OPEN}\s*([\w.:-]++)(.*?){_CLOSE}", reply, re.S):
            pair = r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>"
            if call := _tagged_call(block[1], block[2], pair, tools):
                yield block.span(), call


class Llama:
    """Llama 3.1 to 3.3: bare JSON objects at the start of the reply."""

    name = "llama3_json"

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        return _json({"name": call.name, "parameters": call.arguments})

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[Found]:
        start = 0
        while opening := re.compile(r"[\s;]*+(<\|python_tag\|>)?\s*(?=\{)").match(reply, start):
            call, end = _json_call(reply, opening.end())
            if call is None:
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


def _json_call(reply: str, start: int) -> tuple[ToolCall | None, int]:
    try:
        end = json.JSONDecoder().raw_decode(reply, start)[1]
    except (ValueError, RecursionError):
        return None, start
    value = read_json(reply[start:end])
    if not isinstance(value, dict) or not isinstance(value.get("name"), str) or not value["name"]:
        return None, start
    arguments = value.get("arguments", value.get("parameters", {} if len(value) == 1 else None))
    arguments = read_json(arguments) if isinstance(arguments, str) else arguments
    return (ToolCall(value["name"], arguments) if isinstance(arguments, dict) else None), end


def _tagged_call(name: str, body: str, pair: str, tools: Sequence[Tool]) -> ToolCall | None:
    if re.sub(pair, "", body, flags=re.S).strip():
        return None
    tool = named(name, tools)
    return ToolCall(name, {key: read_value(text, tool, key) for key, text in re.findall(pair, body, re.S)})
