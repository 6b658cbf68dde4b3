"""`lorimer harness show`."""

import asyncio
import json
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lorimer.cli.references import weights_at
from lorimer.core.live_progress import LiveProgress
from lorimer.core.terminal import escape_unprintable, print_json
from lorimer.gateway.conversation import Message, Request, ToolCall
from lorimer.gateway.external import ExternalReply
from lorimer.gateway.settings import EpisodeConfig
from lorimer.harness.names import HarnessSpec
from lorimer.harness.recipes.recipe import Recipe
from lorimer.harness.whitebox.preview import preview_calls
from lorimer.harness.whitebox.space import HarnessSpace, parse_levels
from lorimer.harness.whitebox.space_file import read_space
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.builtin.generator import BuiltinSpec, write_task
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.task import Task

_Calls = Sequence[tuple[Request, Message]]
_EXAMPLE = BuiltinSpec(family="copy-file", depth=0, breadth=0, split="train", seed=0)
_ROOMY = EpisodeConfig(max_turns=3, reply_tokens=4096, context_tokens=131072, cache_tokens=131072)


def show(arguments: Namespace) -> None:
    spec, space = HarnessSpec.parse(arguments.name), read_space(arguments.space)
    recipe = spec.load_recipe()
    space.check(spec.source)
    model = weights_at(arguments.model, are_loaded=False).folder if arguments.model else None
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        if not arguments.task:
            write_task(_EXAMPLE, Path(scratch))
        task = load_task(arguments.task or Path(scratch))
        if recipe or task.mcp_servers or task.skills_dir:
            calls = _played_calls(spec.name, recipe, space, task)
        else:
            calls = preview_calls(space.build_options(spec.name), task.instruction)
    if arguments.json:
        print_json({"harness": spec.name, "calls": [_as_json(*call) for call in calls]})
        return
    lines = [*_heading(spec.name, space), *(_as_tokenised(calls, model) if model else _as_messages(calls))]
    print("\n".join(escape_unprintable(line.expandtabs()) for text in lines for line in text.split("\n")))


def _played_calls(name: str, recipe: Recipe | None, space: HarnessSpace, task: Task) -> _Calls:
    """Play the task in its sandbox, with a model that says Done at once."""
    from lorimer.rollout.black_box import install_black_boxes
    from lorimer.rollout.episode import Assignment
    from lorimer.rollout.rollouts import ExternalSampler, Rollouts

    calls = []

    async def say_done(request: Request) -> ExternalReply:
        calls.append((request, Message("assistant", "Done")))
        return ExternalReply(Message("assistant", "Done"), 0, 0, False)

    asyncio.run(LocalSandboxes(SandboxConfig()).check())
    boxes = install_black_boxes({name: recipe} if recipe else {}, LiveProgress().say)
    Rollouts(ExternalSampler(say_done), _ROOMY, SandboxConfig(), boxes, space=space).run(
        [[Assignment("show", task, name, 0, 0)]]
    )
    return calls


def _heading(name: str, space: HarnessSpace) -> Iterator[str]:
    yield name
    for factor, level in parse_levels(name).items():
        yield f"  {factor}{level}  {space.get_title(factor)}: {space.levels[f'{factor}{level}'].about}"
    output = ", and the output of its commands," if parse_levels(name) else ""
    yield f"The model's replies{output} are made up."


def _news(calls: _Calls) -> Iterator[tuple[Request, list[Message], Message, bool]]:
    """Each call with the messages that it adds, and whether it starts afresh."""
    history: list[Message] = []
    for at, (request, reply) in enumerate(calls):
        extends = (
            at > 0 and request.messages[: len(history)] == history and request.tools == calls[at - 1][0].tools
        )
        yield request, request.messages[len(history) if extends else 0 :], reply, not extends
        history = [*request.messages, reply]


def _as_messages(calls: _Calls) -> Iterator[str]:
    tools = None
    for at, (request, added, reply, is_fresh) in enumerate(_news(calls), 1):
        if is_fresh and at > 1:
            yield f"\n=== From call {at} on, the history is this instead ==="
        if request.tools and request.tools != tools:
            tools = request.tools
            yield "\n[tools]"
            yield from (f"{tool.name}({', '.join(tool.properties)}): {tool.description}" for tool in tools)
        for message in (*added, reply):
            uses = [f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}" for call in message.calls]
            yield "\n".join(filter(None, [f"\n[{message.role}]", message.content, *uses]))


def _as_tokenised(calls: _Calls, model: Path) -> Iterator[str]:
    """Through the model's chat template, as the gateway puts the tokens together."""
    from lorimer.gateway.template import load_template

    template, branches = load_template(model), list[list[int]]()
    last_calls: tuple[ToolCall, ...] = ()
    for request, added, reply, is_fresh in _news(calls):
        if is_fresh:
            branches.append(template.encode_prompt(added, request.tools))
        else:
            branches[-1] += template.encode_continuation(added, request.tools, branches[-1][-1], last_calls)
        branches[-1] += template.encode_reply(reply, request.tools)
        last_calls = reply.calls
    for at, tokens in enumerate(branches):
        yield f"\n=== {'The history then becomes this' if at else 'The text'}: {len(tokens):,} tokens ==="
        yield template.decode_reply(tokens)


def _as_json(request: Request, reply: Message) -> dict[str, Any]:
    def said(message: Message) -> dict[str, Any]:
        uses = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
        return {"role": message.role, "content": message.content, "tool_calls": uses}

    return {
        "tools": [
            {"name": one.name, "description": one.description, "schema": one.schema} for one in request.tools
        ],
        "messages": list(map(said, request.messages)),
        "reply": said(reply),
    }
