"""The tool formats that model families were trained on.

One is chosen by what the chat template writes, because a fine-tuned folder has lost its family's name.
docs/reference/gateway.md says why no library does this reading.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lorimer.gateway.conversation import Tool, ToolCall, find_tool
from lorimer.gateway.formats.base import Found, ToolFormat, read_json
from lorimer.gateway.formats.values import read_value


@dataclass(frozen=True)
class TaggedCalls:
    """The tags of one format. `call_start` captures the tool's name, and `value_start` the argument's.

    Nothing is escaped, so a value may hold these tags too. `value_end` therefore matches only where another
    argument or the call's end follows. A value that holds an `inner_start` with no `inner_end` after it has
    run on into the next argument, because the model left out a closing tag.
    """

    call_start: re.Pattern[str]
    value_start: re.Pattern[str]
    value_end: re.Pattern[str]
    call_end: re.Pattern[str]
    inner_start: re.Pattern[str]
    inner_end: str

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[Found]:
        """Yield each whole call. The position only moves on, so a reply that repeats itself is read once."""
        position = 0
        while opening := self.call_start.search(reply, position):
            texts, position = self._arguments(reply, opening.end())
            closing = self.call_end.match(reply, position)
            if texts is None or closing is None:
                continue
            position = closing.end()
            tool = find_tool(opening[1], tools)
            arguments = {name: read_value(text, tool, name) for name, text in texts.items()}
            yield (opening.start(), position), ToolCall(opening[1], arguments)

    def _arguments(self, reply: str, position: int) -> tuple[dict[str, str] | None, int]:
        """Return the arguments' texts, or None if they are malformed, and where to read on."""
        texts = {}
        while start := self.value_start.match(reply, position):
            end = self.value_end.search(reply, start.end())
            if end is None:
                return None, len(reply)
            text = reply[start.end() : end.start()]
            if self.inner_start.search(text.rpartition(self.inner_end)[2]):
                later_calls = [call.start() for call in self.call_start.finditer(text)]
                return None, start.end() + later_calls[-1] if later_calls else end.end()
            texts[start[1]] = text
            position = end.end()
        return texts, position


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
