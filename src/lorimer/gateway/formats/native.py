"""The tool formats that model families were trained on.

One is chosen by what the chat template writes, because a fine-tuned folder has lost its family's name.
docs/reference/gateway.md says why no library does this reading.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lorimer.gateway.conversation import Tool, ToolCall
from lorimer.gateway.formats.base import Found, ToolFormat, read_json
from lorimer.gateway.formats.tagged import TaggedCalls

OPEN_CALL = "<tool_call>"
_CLOSE_CALL = "</tool_call>"
# Where a tokenizer has these as tokens of their own, only the model and the template may use them.
MARKERS = (
    *(f"<{slash}{tag}>" for tag in ("tool_call", "arg_key", "arg_value", "think") for slash in ("", "/")),
    *("<tool_response>", "</tool_response>", "<|python_tag|>"),
)
# JSON has no < outside its strings. A \ there ends it too, so no text is read from more than two openings.
_JSON_TO_END = re.compile(rf'((?:[^"<\\]++|"(?:[^"\\]++|\\.)*+")*+){_CLOSE_CALL}')
_QWEN_TAGS = TaggedCalls(
    call_start=re.compile(r"<tool_call>\s*+<function=([^>\s<]++)>"),
    value_start=re.compile(r"\s*+<parameter=([^>\n]++)>\n?"),
    value_end=re.compile(r"\n?</parameter>(?=\s*+(?:<parameter=|</function>\s*+</tool_call>))"),
    call_end=re.compile(r"\s*+</function>\s*+</tool_call>"),
    inner_start=re.compile(r"(?:\n|>)<parameter="),
    inner_end="</parameter>",
)
_GLM_TAGS = TaggedCalls(
    call_start=re.compile(r"<tool_call>\s*+([\w.:-]++)"),
    value_start=re.compile(r"\s*+<arg_key>([^<]++)</arg_key>\s*+<arg_value>"),
    value_end=re.compile(r"</arg_value>(?=\s*+(?:<arg_key>|</tool_call>))"),
    call_end=re.compile(r"\s*+</tool_call>"),
    inner_start=re.compile(r"</arg_key>\s*+<arg_value>"),
    inner_end="</arg_value>",
)


class QwenJson:
    """Qwen 2.5 and 3, Hermes."""

    name = "hermes"

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        return f"{OPEN_CALL}\n{_json({'name': call.name, 'arguments': call.arguments})}\n{_CLOSE_CALL}"

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[Found]:
        for opening in re.finditer(rf"{OPEN_CALL}\s*(?=\{{)", reply):
            rest = _JSON_TO_END.match(reply, opening.end())
            if rest and (call := _json_call(rest[1].rstrip())):
                yield (opening.start(), rest.end()), call


class QwenXml:
    """Qwen3-Coder and Qwen 3.5 onwards, Nemotron 3."""

    name = "qwen3_coder"

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        pairs = (
            f"<parameter={key}>\n{_bare(value)}\n</parameter>\n" for key, value in call.arguments.items()
        )
        return f"{OPEN_CALL}\n<function={call.name}>\n{''.join(pairs)}</function>\n{_CLOSE_CALL}"

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[Found]:
        return _QWEN_TAGS.find(reply, tools)


@dataclass(frozen=True)
class Glm:
    """GLM 4.5 puts each tag on a line; from 4.7 on nothing separates them."""

    name: str
    gap: str

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        parts = [OPEN_CALL + call.name]
        for key, value in call.arguments.items():
            parts += [f"<arg_key>{key}</arg_key>", f"<arg_value>{_bare(value)}</arg_value>"]
        return self.gap.join([*parts, _CLOSE_CALL])

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[Found]:
        return _GLM_TAGS.find(reply, tools)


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
