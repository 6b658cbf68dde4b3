"""A compact tool format that needs nothing from the chat template.

A call is a fenced block whose label is the tool's name. Each argument takes one line, and the
last takes all the lines that remain.
"""

import re
from collections.abc import Sequence

from lorimer.gateway.conversation import Tool, ToolCall

_BLOCK = re.compile(r"^ *(?P<fence>`{3,})(?P<name>[^\n`]*)\n(?P<body>.*?)\n? *(?P=fence) *$", re.M | re.S)


def describe_tools(tools: Sequence[Tool]) -> str:
    lines = [f"{tool.name}({', '.join(tool.parameters)}): {tool.description}" for tool in tools]
    examples = [write_call(ToolCall(tool.name, tool.example)) for tool in tools if tool.example]
    return "\n".join(["Tools, one argument per line:", *lines, *(f"Example:\n{text}" for text in examples)])


def write_call(call: ToolCall) -> str:
    body = "\n".join(call.arguments)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", body))])
    return f"{fence}{call.name}\n{body}\n{fence}"


def read_call(reply: str, tools: Sequence[Tool]) -> ToolCall | None:
    """The first call in a reply. Nothing that a model writes is an error here."""
    block = _BLOCK.search(reply)
    if block is None:
        return None
    name = block["name"].strip()
    count = next((len(tool.parameters) for tool in tools if tool.name == name), 1)
    return ToolCall(name, tuple(block["body"].split("\n", count - 1)) if count else ())
