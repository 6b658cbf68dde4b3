"""Demonstrations: a task's solution, spoken through a harness as the policy would have to speak it."""

from collections import deque

from lorimer.core.errors import InputError
from lorimer.core.text import read_text
from lorimer.gateway.conversation import Message, Request, ToolCall
from lorimer.gateway.formats.base import named
from lorimer.gateway.recording import Author
from lorimer.rollout.episode import Assignment, Manners
from lorimer.tasks.builtin.generator import list_oracle_commands, read_builtin_spec
from lorimer.tasks.task import Task


def oracle(assignment: Assignment, manners: Manners) -> Author:
    steps = deque([*_steps(assignment.task), *filter(None, [manners.finish_command])])

    async def speak(request: Request) -> Message:
        if request.purpose == "plan":
            return Message("assistant", "Look, then act." if len(steps) > 1 else "One command.")
        if request.purpose != "act" or not request.tools:
            return Message("assistant", "Work remains." if steps else "Nothing is left.")
        if not steps:
            return Message("assistant", "Done")
        shell = named(manners.shell_tool or "", request.tools)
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
