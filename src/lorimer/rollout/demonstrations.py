"""This module writes demonstrations for the warm start, from a task's oracle or from a teacher model.

A demonstrator replies in the policy's place, inside a real harness. The gateway writes its replies in the
policy's own format, so the policy learns them exactly as it would have to sample them.
"""

import asyncio
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lorimer.core.errors import InfrastructureError, InputError
from lorimer.core.text import read_text
from lorimer.gateway.conversation import Message, Request, Tool, ToolCall, find_tool
from lorimer.gateway.external import ExternalModel
from lorimer.gateway.recording import ReplyWriter
from lorimer.gateway.settings import EndpointConfig
from lorimer.rollout.episode import Assignment, ShellConventions
from lorimer.tasks.builtin.generator import list_oracle_commands, read_builtin_spec
from lorimer.tasks.screen.oracle import ACTIONS_FILE, read_oracle_actions
from lorimer.tasks.screen.packing import SERVER_NAME
from lorimer.tasks.task import Task


def demonstrate_oracle(assignment: Assignment, conventions: ShellConventions) -> ReplyWriter:
    """Return a function that replies with the commands or actions of the task's oracle, one in each turn."""
    task = assignment.task
    actions = deque(read_oracle_actions(task.steps[0].oracle, task.screen))
    commands = deque([] if actions else _list_commands(task))
    if actions and conventions.text_replies:
        raise InputError(f"{assignment.harness} has no tools, so it cannot demonstrate a task on a screen")
    if commands and conventions.screen_tools and not conventions.shell_tool:
        raise InputError(
            f"{assignment.name}: to demonstrate a task that has no shell, write solution/{ACTIONS_FILE}"
        )
    if actions and not conventions.screen_tools and actions[0]["tool"] != "screenshot":
        actions.appendleft({"tool": "screenshot"})  # Only a white-box harness shows the screen unasked.
    if conventions.finish_command:
        commands.append(conventions.finish_command)

    async def write_reply(request: Request) -> Message:
        replies = conventions.text_replies
        if replies:
            text = replies.write_command(commands.popleft()) if commands else replies.finish
            return Message("assistant", text)
        if request.purpose == "plan":
            return Message(
                "assistant", "Look, then act." if len(actions) + len(commands) > 1 else "One command."
            )
        if request.purpose != "act" or not request.tools:
            return Message("assistant", "Work remains." if actions or commands else "Nothing is left.")
        if actions:
            screen_call = _call_screen(actions.popleft(), conventions, request.tools, assignment.harness)
            return Message("assistant", "", (screen_call,))
        if not commands:
            return Message("assistant", "Done")

        shell = find_tool(conventions.shell_tool or "", request.tools)
        if shell is None or not shell.required:
            raise InputError(
                f"{assignment.harness}: to demonstrate solutions, the recipe's shell_tool must name the tool "
                f"that runs a command; the harness offers {', '.join(tool.name for tool in request.tools)}"
            )
        call = ToolCall(shell.name, {shell.required[0]: commands.popleft()})
        return Message("assistant", "", (call,))

    return write_reply


class Teacher:
    """A Teacher is a demonstrator that passes the harness's conversation and tools to an external model."""

    def __init__(self, config: EndpointConfig) -> None:
        self._model = ExternalModel(config, "warm_start.teacher")

    def __call__(self, assignment: Assignment, conventions: ShellConventions) -> ReplyWriter:
        return self._write_reply

    def check(self) -> None:
        """Make one short call, so that a wrong address, key or name is found before any other work."""
        try:
            asyncio.run(self._model.ask(Request([Message("user", "Say OK.")]), retries=0))
        except InfrastructureError as error:
            raise InputError(str(error)) from error

    async def _write_reply(self, request: Request) -> Message:
        # The teacher has its own limit on tokens, which must also cover its hidden reasoning.
        reply = await self._model.ask(replace(request, max_tokens=None))
        message = reply.message
        message.calls = message.calls[: request.max_tool_calls]
        return message


def _call_screen(
    action: Mapping[str, Any], conventions: ShellConventions, tools: Sequence[Tool], harness: str
) -> ToolCall:
    """Return an action as a call, under the harness's name for its tool."""
    arguments = dict(action)
    kind = arguments.pop("tool")
    if conventions.screen_tools:
        return ToolCall(conventions.screen_tools[kind], arguments)

    # Most harnesses put the server's name before the tool's, as in mcp__screen__click.
    for pattern in (rf"(.*[\W_])?{SERVER_NAME}[\W_]+{kind}", kind):
        for tool in tools:
            if re.fullmatch(pattern, tool.name):
                return ToolCall(tool.name, arguments)
    raise InputError(
        f"{harness}: to demonstrate a task on a screen, the harness must offer the screen's tool {kind}; "
        f"it offers {', '.join(tool.name for tool in tools)}. If it hides tools behind a search, use its "
        "compact profile"
    )


def _list_commands(task: Task) -> list[str]:
    """Return the commands of a task's oracle.

    A user's script is one command, because its lines may share variables and a working folder.
    """
    builtin_spec = read_builtin_spec(task)
    if builtin_spec:
        return list_oracle_commands(builtin_spec)

    script = read_text(task.steps[0].oracle)
    if script.startswith("#!"):
        _, _, script = script.partition("\n")
    return [script.strip()]
