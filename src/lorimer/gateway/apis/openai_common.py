"""This module holds what OpenAI's two APIs share: their tools and their errors.

A freeform tool takes raw text instead of JSON. The model sees it as a tool with one argument, `input`.
"""

import orjson

from lorimer.core.http import Json
from lorimer.gateway.apis.base import ApiError
from lorimer.gateway.apis.parsing import Fields
from lorimer.gateway.conversation import Tool, ToolCall, make_text_schema


def parse_function_tool(tool: Fields) -> Tool:
    return Tool(tool.require("name", str), tool.get("description", str) or "", tool.get_object("parameters"))


def parse_freeform_tool(tool: Fields, grammar: Fields) -> Tool:
    """Return a freeform tool. Its grammar is only shown to the model, as sampling is never constrained."""
    description = tool.get("description", str) or ""
    definition = grammar.get("definition", str)
    if definition:
        description += f"\nThe input follows this grammar:\n{definition}"
    return Tool(tool.require("name", str), description, make_text_schema("input"))


def parse_max_tool_calls(body: Fields) -> int | None:
    """Return how many tool calls the request allows in a reply, or None for any number."""
    body.ignore("tool_choice", "auto", "none")
    if body.values.get("tool_choice") == "none":
        return 0
    return 1 if body.get("parallel_tool_calls", bool) is False else None


def format_arguments(call: ToolCall) -> str:
    return orjson.dumps(call.arguments).decode()


def format_freeform_input(call: ToolCall) -> str:
    """Return a freeform call's text, or all its arguments as JSON if the model gave no such text."""
    text = call.arguments.get("input")
    return text if isinstance(text, str) else format_arguments(call)


def format_openai_error(error: ApiError) -> Json:
    error_type = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": error.message, "type": error_type, "param": error.param, "code": error.code}}
