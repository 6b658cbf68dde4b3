"""`lorimer harness show` prints what a model would see under a harness."""

import json
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorimer.cli.arguments import (
    HARNESS_HELP,
    MODEL_HELP,
    Commands,
    add_command,
    add_json_flag,
    add_space_flag,
    create_progress,
    get_flag_names,
)
from lorimer.core.terminal import escape_unprintable, print_json

if TYPE_CHECKING:
    from lorimer.api.harnesses import HarnessPreview, PreviewCall, RenderedBranch
    from lorimer.gateway.conversation import Message


def register(commands: Commands) -> None:
    command = add_command(commands, "show", show, "print what a model would see under a harness")
    command.add_argument("name", metavar="NAME", help=HARNESS_HELP)
    command.add_argument("--task", type=Path, metavar="PATH", help="default: a built-in one")
    output = command.add_mutually_exclusive_group()
    output.add_argument("--model", help=f"to show the very text, in its chat template: {MODEL_HELP}")
    add_space_flag(command)
    add_json_flag(output)


def show(arguments: Namespace) -> None:
    from lorimer.api.harnesses import load_harness, preview_harness, render_branches
    from lorimer.api.references import resolve_model

    harness = load_harness(arguments.name, arguments.space)
    model = None
    if arguments.model:
        model = resolve_model(arguments.model, get_flag_names("harness show"), with_weights=False)
    preview = preview_harness(harness, arguments.task, create_progress())

    if arguments.json:
        print_json({"harness": preview.name, "calls": [_convert_call(call) for call in preview.calls]})
        return
    if model:
        body = _format_branches(render_branches(preview.calls, model.folder))
    else:
        body = _format_messages(preview.calls)
    text = "\n".join([*_format_heading(preview), *body])
    print("\n".join(escape_unprintable(line.expandtabs()) for line in text.split("\n")))


def _format_heading(preview: "HarnessPreview") -> Iterator[str]:
    from lorimer.harness.whitebox.space import parse_levels

    space = preview.space
    levels = parse_levels(preview.name)
    yield preview.name
    for factor, level in levels.items():
        yield f"  {factor}{level}  {space.get_title(factor)}: {space.levels[f'{factor}{level}'].about}"
    if levels:
        yield "The model's replies, and the output of its commands, are made up."
    else:
        yield "The model's replies are made up."


def _format_messages(calls: Sequence["PreviewCall"]) -> Iterator[str]:
    shown_tools = None
    for number, call in enumerate(calls, 1):
        if call.starts_branch and number > 1:
            yield f"\n=== From call {number} on, the history is this instead ==="

        tools = call.request.tools
        if tools and tools != shown_tools:
            shown_tools = tools
            yield "\n[tools]"
            for tool in tools:
                yield f"{tool.name}({', '.join(tool.properties)}): {tool.description}"

        for message in (*call.new_messages, call.reply):
            yield f"\n[{message.role}]"
            if message.content:
                yield message.content
            for tool_call in message.calls:
                yield f"{tool_call.name} {json.dumps(tool_call.arguments, ensure_ascii=False)}"


def _format_branches(branches: Sequence["RenderedBranch"]) -> Iterator[str]:
    for index, branch in enumerate(branches):
        title = "The history then becomes this" if index else "The text"
        yield f"\n=== {title}: {branch.tokens:,} tokens ==="
        yield branch.text


def _convert_call(call: "PreviewCall") -> dict[str, Any]:
    return {
        "tools": [
            {"name": tool.name, "description": tool.description, "schema": tool.schema}
            for tool in call.request.tools
        ],
        "messages": [_convert_message(message) for message in call.request.messages],
        "reply": _convert_message(call.reply),
    }


def _convert_message(message: "Message") -> dict[str, Any]:
    tool_calls = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
    return {"role": message.role, "content": message.content, "tool_calls": tool_calls}
