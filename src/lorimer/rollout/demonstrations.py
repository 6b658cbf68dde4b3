"""Demonstrations: a task's solution, spoken through a harness as the policy would have to speak it."""

import asyncio
from collections import deque
from dataclasses import replace

from lorimer.core.errors import InfrastructureError, InputError
from lorimer.core.text import read_text
from lorimer.gateway.conversation import Message, Request, ToolCall, find_tool
from lorimer.gateway.external import ExternalModel
from lorimer.gateway.recording import ReplyWriter
from lorimer.gateway.settings import EndpointConfig
from lorimer.rollout.episode import Assignment, ShellConventions
from lorimer.tasks.builtin.generator import list_oracle_commands, read_builtin_spec
from lorimer.tasks.task import Task


class Teacher:
    def __init__(self, config: EndpointConfig) -> None:
        self._model = ExternalModel(config, "warm_start.teacher")

    def __call__(self, assignment: Assignment, manners: ShellConventions) -> ReplyWriter:
        return self._reply

    def check(self) -> None:
        """One short call, so that a wrong address, key or name is found before any other work."""
        try:
            asyncio.run(self._model.ask(Request([Message("user", "Say OK.")]), retries=0))
        except InfrastructureError as error:
            raise InputError(str(error)) from error

    async def _reply(self, request: Request) -> Message:
        reply = (await self._model.ask(replace(request, max_tokens=None))).message
        reply.calls = reply.calls[: request.max_tool_calls]
        return reply


def demonstrate_oracle(assignment: Assignment, manners: ShellConventions) -> ReplyWriter:
    steps = deque([*_steps(assignment.task), *filter(None, [manners.finish_command])])

    async def speak(request: Request) -> Message:
        if request.purpose == "plan":
            return Message("assistant", "Look, then act." if len(steps) > 1 else "One command.")
        if request.purpose != "act" or not request.tools:
            return Message("assistant", "Work remains." if steps else "Nothing is left.")
        if not steps:
            return Message("assistant", "Done")
        shell = find_tool(manners.shell_tool or "", request.tools)
        if shell is None or not shell.required:
            raise InputError(
                f"{assignment.harness}: to demonstrate solutions, the recipe's shell_tool must name the tool "
                f"that runs a command; the harness offers {', '.join(tool.name for tool in request.tools)}"
            )
        return Message("assistant", "", (ToolCall(shell.name, {shell.required[0]: steps.popleft()}),))

    return speak


def _steps(task: Task) -> list[str]:
    """A user's script runs whole, because its lines may share variables and a working folder."""
    if settings := read_builtin_spec(task):
        return list_oracle_commands(settings)
    script = read_text(task.steps[0].oracle)
    return [(script.partition("\n")[2] if script.startswith("#!") else script).strip()]
