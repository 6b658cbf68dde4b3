"""This module holds the tool formats that model families were trained on.

A format is chosen by what the chat template writes, because a fine-tuned folder has lost its family's name.
That rules out the `renderers` library, which chooses by name. transformers' `parse_response` needs a response
template, which few checkpoints carry.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lorimer.gateway.conversation import Tool, ToolCall, find_tool
from lorimer.gateway.formats.base import CallMatch, ToolFormat, parse_json
from lorimer.gateway.formats.values import parse_argument

OPEN_CALL = "<tool_call>"
_CLOSE_CALL = "</tool_call>"
# Where a tokenizer has these as tokens of their own, only the model and the template may use them.
CONTROL_TAGS = (
    "<tool_call>",
    "</tool_call>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "<think>",
    "</think>",
    "<tool_response>",
    "</tool_response>",
    "<|python_tag|>",
)
_JSON_CALL_START = re.compile(rf"{OPEN_CALL}\s*(?=\{{)")
# JSON has no < or \ outside its strings, so a match stops at either. No text is therefore scanned from more
# than two opening tags, and parsing takes linear time.
_JSON_UNTIL_CLOSE = re.compile(rf'((?:[^"<\\]++|"(?:[^"\\]++|\\.)*+")*+){_CLOSE_CALL}')
_LLAMA_CALL_START = re.compile(r"[\s;]*+(<\|python_tag\|>)?\s*(?=\{)")


@dataclass(frozen=True)
class _TagParser:
    """This parser finds calls whose arguments stand unquoted between tags, as in Qwen3-Coder and GLM.

    `call_start` captures the tool's name, and `value_start` the argument's. Nothing is escaped, so a value
    may hold these tags too. `value_end` therefore matches only where another argument or the call's end
    follows. A value that holds an `inner_start` with no `inner_end` after it has run on into the next
    argument, because the model left out a closing tag.
    """

    call_start: re.Pattern[str]
    value_start: re.Pattern[str]
    value_end: re.Pattern[str]
    call_end: re.Pattern[str]
    inner_start: re.Pattern[str]
    inner_end: str

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[CallMatch]:
        """Yield each complete call. The position only moves on, so a repetitive reply is scanned once."""
        position = 0
        while opening := self.call_start.search(reply, position):
            texts, position = self._read_arguments(reply, opening.end())
            closing = self.call_end.match(reply, position)
            if texts is None or closing is None:
                continue

            position = closing.end()
            tool_name = opening[1]
            tool = find_tool(tool_name, tools)
            arguments = {name: parse_argument(text, tool, name) for name, text in texts.items()}
            yield CallMatch(opening.start(), position, ToolCall(tool_name, arguments))

    def _read_arguments(self, reply: str, position: int) -> tuple[dict[str, str] | None, int]:
        """Return the arguments' texts, or None if they are malformed, and the position to go on from."""
        texts = {}
        while opening := self.value_start.match(reply, position):
            closing = self.value_end.search(reply, opening.end())
            if closing is None:
                return None, len(reply)

            text = reply[opening.end() : closing.start()]
            _, _, after_last_inner_end = text.rpartition(self.inner_end)
            if self.inner_start.search(after_last_inner_end):
                # This call is malformed, but its value may have swallowed the start of a well-formed one.
                later_starts = [match.start() for match in self.call_start.finditer(text)]
                if later_starts:
                    return None, opening.end() + later_starts[-1]
                return None, closing.end()

            texts[opening[1]] = text
            position = closing.end()
        return texts, position


_QWEN_PARSER = _TagParser(
    call_start=re.compile(r"<tool_call>\s*+<function=([^>\s<]++)>"),
    value_start=re.compile(r"\s*+<parameter=([^>\n]++)>\n?"),
    value_end=re.compile(r"\n?</parameter>(?=\s*+(?:<parameter=|</function>\s*+</tool_call>))"),
    call_end=re.compile(r"\s*+</function>\s*+</tool_call>"),
    inner_start=re.compile(r"(?:\n|>)<parameter="),
    inner_end="</parameter>",
)
_GLM_PARSER = _TagParser(
    call_start=re.compile(r"<tool_call>\s*+([\w.:-]++)"),
    value_start=re.compile(r"\s*+<arg_key>([^<]++)</arg_key>\s*+<arg_value>"),
    value_end=re.compile(r"</arg_value>(?=\s*+(?:<arg_key>|</tool_call>))"),
    call_end=re.compile(r"\s*+</tool_call>"),
    inner_start=re.compile(r"</arg_key>\s*+<arg_value>"),
    inner_end="</arg_value>",
)


class QwenJson:
    """Qwen 2.5, Qwen 3 and Hermes write a call as a JSON object between tags."""

    name = "hermes"

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        body = _dump_json({"name": call.name, "arguments": call.arguments})
        return f"{OPEN_CALL}\n{body}\n{_CLOSE_CALL}"

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[CallMatch]:
        for opening in _JSON_CALL_START.finditer(reply):
            body = _JSON_UNTIL_CLOSE.match(reply, opening.end())
            if body is None:
                continue
            call = _parse_json_call(body[1].rstrip())
            if call:
                yield CallMatch(opening.start(), body.end(), call)


class QwenXml:
    """Qwen3-Coder, Qwen 3.5 onwards and Nemotron 3 write each argument between tags of its own."""

    name = "qwen3_coder"

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        parameters = "".join(
            f"<parameter={key}>\n{_format_unquoted(value)}\n</parameter>\n"
            for key, value in call.arguments.items()
        )
        return f"{OPEN_CALL}\n<function={call.name}>\n{parameters}</function>\n{_CLOSE_CALL}"

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[CallMatch]:
        return _QWEN_PARSER.find(reply, tools)


@dataclass(frozen=True)
class Glm:
    """GLM writes each key and value between tags. GLM 4.5 separates them by newlines, and 4.7 by nothing."""

    name: str
    separator: str

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        parts = [OPEN_CALL + call.name]
        for key, value in call.arguments.items():
            parts += [f"<arg_key>{key}</arg_key>", f"<arg_value>{_format_unquoted(value)}</arg_value>"]
        return self.separator.join([*parts, _CLOSE_CALL])

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[CallMatch]:
        return _GLM_PARSER.find(reply, tools)


class Llama:
    """Llama 3.1 to 3.3 write calls as bare JSON objects at the start of the reply."""

    name = "llama3_json"

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        return _dump_json({"name": call.name, "parameters": call.arguments})

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[CallMatch]:
        start = 0
        while opening := _LLAMA_CALL_START.match(reply, start):
            try:
                _, end = json.JSONDecoder().raw_decode(reply, opening.end())
            except (ValueError, RecursionError):
                return
            call = _parse_json_call(reply[opening.end() : end])
            if call is None:
                return
            yield CallMatch(start, end, call)
            start = end


NATIVE_FORMATS: tuple[ToolFormat, ...] = (
    QwenJson(),
    QwenXml(),
    Glm("glm45", separator="\n"),
    Glm("glm47", separator=""),
    Llama(),
)


def _dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _format_unquoted(value: Any) -> str:
    return value if isinstance(value, str) else _dump_json(value)


def _parse_json_call(text: str) -> ToolCall | None:
    """Parse a JSON object with a name and its arguments, or return None if the text is anything else."""
    value = parse_json(text)
    if not isinstance(value, dict):
        return None
    name = value.get("name")
    if not isinstance(name, str) or not name:
        return None
    if len(value) == 1:
        return ToolCall(name, {})

    arguments = value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):
        arguments = parse_json(arguments)
    return ToolCall(name, arguments) if isinstance(arguments, dict) else None
