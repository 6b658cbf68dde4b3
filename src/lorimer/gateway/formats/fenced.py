"""This module defines a compact tool format, for models whose chat template has none.

A call is a fenced block whose label is the tool's name. Each required argument takes one line, and the last
takes all the lines that remain. Arguments that do not fit that layout are written as one JSON object.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from lorimer.gateway.conversation import Tool, ToolCall, find_tool
from lorimer.gateway.formats.base import CallMatch, parse_json
from lorimer.gateway.formats.schemas import (
    list_types,
    reduce_argument_schema,
    reduce_schema,
    resolve_reference,
)
from lorimer.gateway.formats.values import parse_argument

_OPENING_FENCE = re.compile(r"^ *+(`{3,}+)([^\n`]*+)\n", re.MULTILINE)
_CLOSING_FENCE = re.compile(r"(?<!`)(`{3,}+) *+$", re.MULTILINE)


class _Block(NamedTuple):
    start: int
    end: int
    fence: str
    label: str
    body: str


class Fenced:
    """This tool format writes each call as a Markdown code block."""

    name = "fenced"

    def describe(self, tools: Sequence[Tool]) -> str:
        """Return the part of the system prompt that lists the tools and shows how to call them."""
        lines = ["Tools, one argument per line:", *map(_format_signature, tools)]
        has_optional_arguments = any(set(tool.properties) - set(tool.required) for tool in tools)
        if has_optional_arguments:
            lines.append("To give [optional] arguments, write all as one JSON object.")

        examples = [ToolCall(tool.name, tool.example) for tool in tools if tool.example]
        if not examples:
            examples = [ToolCall(tools[0].name, {name: f"<{name}>" for name in tools[0].required})]
        lines += [f"Example:\n{self.write(call, tools)}" for call in examples]
        return "\n".join(lines)

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        tool = find_tool(call.name, tools)
        names = tool.required if tool else call.arguments
        values = [call.arguments.get(name, "") for name in names]
        body = "\n".join(value if isinstance(value, str) else json.dumps(value) for value in values)
        if _parse_arguments(body, tool) != call.arguments:
            body = json.dumps(call.arguments, ensure_ascii=False)

        most_backticks = max(map(len, re.findall("`+", body)), default=0)
        fence = "`" * max(3, most_backticks + 1)
        return f"{fence}{call.name}\n{body}\n{fence}"

    def remove_labels(self, text: str) -> str:
        """Take the labels off a text's blocks, so that a code sample is not read as a call."""
        pieces = []
        position = 0
        for block in _find_blocks(text):
            pieces.append(f"{text[position : block.start]}{block.fence}\n{block.body}\n{block.fence}")
            position = block.end
        return "".join(pieces) + text[position:]

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[CallMatch]:
        """Yield the blocks that are calls.

        Beside a call to an offered tool, a block with any other label is a code sample. Without such a call,
        the model may have mistaken a tool's name. That block is then a call, so the harness can correct it.
        """
        blocks = [(block, _match_tool(block.label, tools)) for block in _find_blocks(reply)]
        calls_offered_tool = any(tool for _, tool in blocks)
        for block, tool in blocks:
            if tool:
                name = tool.name
            elif block.label and not calls_offered_tool:
                name = block.label
            else:
                continue
            yield CallMatch(block.start, block.end, ToolCall(name, _parse_arguments(block.body, tool)))


def _match_tool(label: str, tools: Sequence[Tool]) -> Tool | None:
    """Find a tool by its name, in any case if need be: models write `bash` for a tool called `Bash`."""
    similar_tools = (tool for tool in tools if tool.name.lower() == label.lower())
    return find_tool(label, tools) or next(similar_tools, None)


def _find_blocks(text: str) -> Iterator[_Block]:
    """Yield each fenced block, which ends with the first line that ends in its fence.

    The closing fences are listed first. A single pattern would take quadratic time, because it would scan to
    the end of the text from each fence that is never closed.
    """
    closings = list(_CLOSING_FENCE.finditer(text))
    lengths = [len(closing[1]) for closing in closings]
    # longest_from[i] is the length of the longest closing fence from the i-th on.
    longest_from = list(accumulate(reversed(lengths), max, initial=0))[::-1]

    position = 0
    while opening := _OPENING_FENCE.search(text, position):
        fence, label = opening.groups()
        position = opening.end()
        index = bisect_left(closings, position, key=re.Match.start)
        if longest_from[index] < len(fence):
            continue
        while lengths[index] < len(fence):
            index += 1

        closing = closings[index]
        body = text[position : closing.end(1) - len(fence)].rstrip(" ").removesuffix("\n")
        position = closing.end()
        yield _Block(opening.start(), position, fence, label.strip(), body)


def _parse_arguments(body: str, tool: Tool | None) -> Mapping[str, Any]:
    if tool is None:
        return {"input": body}

    as_json = parse_json(body) if body.lstrip().startswith("{") else None
    if isinstance(as_json, dict) and as_json and _is_object_of_arguments(as_json, tool):
        return as_json
    if as_json == {} and not tool.schema.get("required"):
        return {}

    names = tool.required
    if not names and body.strip():
        names = list(tool.properties)[:1]
    lines = body.split("\n", len(names) - 1)
    return {name: parse_argument(line, tool, name) for name, line in zip(names, lines, strict=False)}


def _is_object_of_arguments(value: Mapping[str, Any], tool: Tool) -> bool:
    """Tell an object that holds all the arguments from a first argument that is itself JSON."""
    if not tool.properties or set(value) <= set(tool.properties):
        return True
    if not tool.required or "object" in list_types(reduce_argument_schema(tool.schema, tool.required[0])):
        return False
    return set(tool.required) <= set(value)  # The model has added an argument that the tool lacks.


def _format_signature(tool: Tool) -> str:
    parameters = []
    for name in tool.required:
        # MCP servers often keep the schema of an object or a choice under $defs.
        schema = resolve_reference(tool.properties.get(name), tool.schema)
        parameters.append(_format_parameter(name, schema, tool))

    optional_names = [name for name in tool.properties if name not in tool.required]
    if optional_names:
        parameters.append(f"[{', '.join(optional_names)}]")
    return f"{tool.name}({', '.join(parameters)}): {tool.description}"


def _format_parameter(name: str, schema: Any, tool: Tool) -> str:
    type_text = _format_type(schema, tool)
    return name if type_text == "string" else f"{name}: {type_text}"


def _format_type(schema: Any, tool: Tool) -> str:
    if not isinstance(schema, dict):
        return "string"
    if isinstance(schema.get("enum"), list):
        return "|".join(map(str, schema["enum"]))
    if isinstance(schema.get("properties"), dict):
        fields = (_format_parameter(name, field, tool) for name, field in schema["properties"].items())
        return "{" + ", ".join(fields) + "}"
    if "items" in schema:
        return f"[{_format_type(schema['items'], tool)}]"
    return "|".join(list_types(reduce_schema(schema, tool.schema))) or "string"
