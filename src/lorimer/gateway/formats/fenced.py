"""A compact tool format that needs nothing from the chat template.

A call is a fenced block whose label is the tool's name. Each required argument takes one line, and
the last takes all the lines that remain. Arguments that do not fit that are one JSON object instead.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lorimer.gateway.conversation import Tool, ToolCall
from lorimer.gateway.formats.base import Found, named, read_json, read_value, types_of

_BLOCK = re.compile(r"^ *(?P<fence>`{3,})(?P<name>[^\n`]*)\n(?P<body>.*?)\n? *(?P=fence) *$", re.M | re.S)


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
        tool = named(call.name, tools)
        values = [call.arguments.get(name, "") for name in (tool.required if tool else call.arguments)]
        body = "\n".join(value if isinstance(value, str) else json.dumps(value) for value in values)
        if _arguments(body, tool) != call.arguments:
            body = json.dumps(call.arguments, ensure_ascii=False)
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", body))])
        return f"{fence}{call.name}\n{body}\n{fence}"

    def as_prose(self, text: str) -> str:
        """Takes the labels off its blocks, so that a code sample is not read as a call."""
        return _BLOCK.sub(lambda block: f"{block['fence']}\n{block['body']}\n{block['fence']}", text)

    def find(self, reply: str, tools: Sequence[Tool]) -> Iterator[Found]:
        for block in _BLOCK.finditer(reply):
            if label := block["name"].strip():
                # Models write `bash` for a tool called `Bash`.
                alike = (tool for tool in tools if tool.name.lower() == label.lower())
                tool = named(label, tools) or next(alike, None)
                yield block.span(), ToolCall(tool.name if tool else label, _arguments(block["body"], tool))


def _arguments(body: str, tool: Tool | None) -> Mapping[str, Any]:
    if tool is None:
        return {"input": body}
    whole = read_json(body) if body.lstrip().startswith("{") else None
    if isinstance(whole, dict) and whole and set(whole) <= set(tool.properties):
        return whole
    names = tool.required or (list(tool.properties)[:1] if body.strip() else [])
    lines = body.split("\n", len(names) - 1)
    return {name: read_value(line, tool, name) for name, line in zip(names, lines, strict=False)}


def _signature(tool: Tool) -> str:
    parameters = [_parameter(name, tool.properties.get(name)) for name in tool.required]
    if optional := [name for name in tool.properties if name not in tool.required]:
        parameters.append(f"[{', '.join(optional)}]")
    return f"{tool.name}({', '.join(parameters)}): {tool.description}"


def _parameter(name: str, schema: Any) -> str:
    shape = _shape(schema)
    return name if shape == "string" else f"{name}: {shape}"


def _shape(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "string"
    if isinstance(schema.get("enum"), list):
        return "|".join(map(str, schema["enum"]))
    if isinstance(schema.get("properties"), dict):
        return f"{{{', '.join(_parameter(*pair) for pair in schema['properties'].items())}}}"
    if "items" in schema:
        return f"[{_shape(schema['items'])}]"
    return "|".join(types_of(schema)) or "string"
