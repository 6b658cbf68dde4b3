"""Tools in both of OpenAI's APIs. A model sees a freeform tool as one with a single text argument."""

import orjson

from lorimer.gateway.apis.fields import Fields
from lorimer.gateway.conversation import Tool, ToolCall, make_text_schema


def function_tool(tool: Fields) -> Tool:
    return Tool(tool.need("name", str), tool.get("description", str) or "", tool.tree("parameters"))


def freeform_tool(tool: Fields, grammar: Fields) -> Tool:
    """Sampling is never constrained, so a grammar is only shown."""
    description = tool.get("description", str) or ""
    if definition := grammar.get("definition", str):
        description += f"\nThe input follows this grammar:\n{definition}"
    return Tool(tool.need("name", str), description, make_text_schema("input"))


def max_tool_calls(body: Fields) -> int | None:
    body.ignore("tool_choice", "auto", "none")
    if body.values.get("tool_choice") == "none":
        return 0
    return 1 if body.get("parallel_tool_calls", bool) is False else None


def arguments_text(call: ToolCall) -> str:
    return orjson.dumps(call.arguments).decode()


def freeform_text(call: ToolCall) -> str:
    text = call.arguments.get("input")
    return text if isinstance(text, str) else arguments_text(call)
