"""A compact tool format that needs nothing from the chat template.

A call is a fenced block whose label is the tool's name. Each required argument takes one line, and
the last takes all the lines that remain. Arguments that do not fit that are one JSON object instead.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from lorimer.gateway.conversation import Tool, ToolCall, find_tool
from lorimer.gateway.formats.base import Found, read_json
from lorimer.gateway.formats.schemas import argument_schema, reduced, resolved, types_of
from lorimer.gateway.formats.values import read_value

_OPENING = re.compile(r"^ *+(`{3,}+)([^\n`]*+)\n", re.M)
_CLOSING = re.compile(r"(?<!`)(`{3,}+) *+$", re.M)


class _Block(NamedTuple):
    span: tuple[int, int]
    fence: str
    label: str
    body: str


class Fenced:
    name = "fenced"

    def describe(self, tools: Sequence[Tool]) -> str:
        lines = ["Tools, one argument per line:", *map(_signature, tools)]
        if any(set(tool.properties) - set(tool.required) for tool in tools):
            lines.append("To give [optional] arguments, write all as one JSON object.")
        examples = [ToolCall(tool.name, tool.example) for tool in tools if tool.example]
        pattern = ToolCall(tools[0].name, {name: f"<{name}>" for name in tools[0].required})
        return "\n".join(
            [*lines, *(f"Example:\n{self.write(call, tools)}" for call in examples or [pattern])]
        )

    def write(self, call: ToolCall, tools: Sequence[Tool]) -> str:
        tool = find_tool(call.name, tools)
        values = [call.arguments.get(name, "") for name in (tool.required if tool else call.arguments)]
        body = "\n".join(value if isinstance(value, str) else json.dumps(value) for value in values)
        if _arguments(body, tool) != call.arguments:
            body = json.dumps(call.arguments, ensure_ascii=False)
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", body))])
        return f"{fence}{call.name}\n{body}\n{fence}"

    def as_prose(self, text: str) -> str:
        """Takes the labels off its blocks, so that a code sample is not read as a call."""
        pieces, position = [], 0
        for (start, end), fence, _, body in _blocks(text):
            pieces.append(f"{text[position:start]}{fence}\n{body}\n{fence}")
            position = end
        return "".join(pieces) + text[position:]

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[Found]:
        """Beside a call to an offered tool, a block with any other label is a code sample.

        Without such a call, the model may have mistaken a tool's name, and its harness can tell it so.
        """
        blocks = [(block, _tool_for(block.label.strip(), tools)) for block in _blocks(reply)]
        calls_a_tool = any(tool for _, tool in blocks)
        for block, tool in blocks:
            if tool:
                yield block.span, ToolCall(tool.name, _arguments(block.body, tool))
            elif block.label.strip() and not calls_a_tool:
                yield block.span, ToolCall(block.label.strip(), _arguments(block.body, None))


def _tool_for(label: str, tools: Sequence[Tool]) -> Tool | None:
    """Models write `bash` for a tool called `Bash`."""
    alike = (tool for tool in tools if tool.name.lower() == label.lower())
    return find_tool(label, tools) or next(alike, None)


def _blocks(text: str) -> Iterator[_Block]:
    """A block ends with the first line that ends in its fence.

    One pattern for it all would read to the end of the text from each fence that is never closed.
    """
    closings, position = list(_CLOSING.finditer(text)), 0
    longest_from = list(accumulate((len(one[1]) for one in reversed(closings)), max, initial=0))[::-1]
    while opening := _OPENING.search(text, position):
        (fence, label), position = opening.groups(), opening.end()
        at = bisect_left(closings, position, key=re.Match.start)
        if longest_from[at] >= len(fence):
            while len(closings[at][1]) < len(fence):
                at += 1
            body = text[position : closings[at].end(1) - len(fence)].rstrip(" ").removesuffix("\n")
            position = closings[at].end()
            yield _Block((opening.start(), position), fence, label, body)


def _arguments(body: str, tool: Tool | None) -> Mapping[str, Any]:
    if tool is None:
        return {"input": body}
    whole = read_json(body) if body.lstrip().startswith("{") else None
    if isinstance(whole, dict) and whole and _holds_the_arguments(whole, tool):
        return whole
    if whole == {} and not tool.schema.get("required"):
        return {}
    names = tool.required or (list(tool.properties)[:1] if body.strip() else [])
    lines = body.split("\n", len(names) - 1)
    return {name: read_value(line, tool, name) for name, line in zip(names, lines, strict=False)}


def _holds_the_arguments(whole: Mapping[str, Any], tool: Tool) -> bool:
    """Tell an object of arguments from a first argument that is itself JSON."""
    if not tool.properties or set(whole) <= set(tool.properties):
        return True
    if not tool.required or "object" in types_of(argument_schema(tool.schema, tool.required[0])):
        return False
    return set(tool.required) <= set(whole)  # the model has added an argument that the tool lacks


def _signature(tool: Tool) -> str:
    # MCP servers often keep the schema of an object or a choice under $defs.
    parameters = [
        _parameter(name, resolved(tool.properties.get(name), tool.schema), tool) for name in tool.required
    ]
    if optional := [name for name in tool.properties if name not in tool.required]:
        parameters.append(f"[{', '.join(optional)}]")
    return f"{tool.name}({', '.join(parameters)}): {tool.description}"


def _parameter(name: str, schema: Any, tool: Tool) -> str:
    shape = _shape(schema, tool)
    return name if shape == "string" else f"{name}: {shape}"


def _shape(schema: Any, tool: Tool) -> str:
    if not isinstance(schema, dict):
        return "string"
    if isinstance(schema.get("enum"), list):
        return "|".join(map(str, schema["enum"]))
    if isinstance(schema.get("properties"), dict):
        fields = (_parameter(name, field, tool) for name, field in schema["properties"].items())
        return f"{{{', '.join(fields)}}}"
    if "items" in schema:
        return f"[{_shape(schema['items'], tool)}]"
    return "|".join(types_of(reduced(schema, tool.schema))) or "string"
