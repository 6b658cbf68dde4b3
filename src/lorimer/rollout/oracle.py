"""Demonstrations: a task's solution, spoken through a harness as the policy would have to speak it."""

from collections import deque
from collections.abc import Sequence

from lorimer.gateway.conversation import Message, Tool, ToolCall
from lorimer.gateway.core import Recording
from lorimer.gateway.fenced import write_call
from lorimer.harness.agent import Purpose, Speaker
from lorimer.harness.tools import Toolbox
from lorimer.rollout.episode import Assignment
from lorimer.tasks.builtin import oracle_steps, settings_of
from lorimer.tasks.harbor import Task
from lorimer.text import read_text


def oracle_speaker(assignment: Assignment, recording: Recording, toolbox: Toolbox) -> Speaker:
    steps = deque(_steps(assignment.task))

    async def speak(messages: Sequence[Message], tools: Sequence[Tool], purpose: Purpose) -> Message:
        if purpose == "act":
            reply = write_call(ToolCall(toolbox.shell_name, (steps.popleft(),))) if steps else "Done"
        elif purpose == "plan":
            reply = "Look, then act." if len(steps) > 1 else "One command."
        else:
            reply = "Work remains." if steps else "Nothing is left."
        return recording.demonstrate(messages, tools, reply)

    return speak


def _steps(task: Task) -> list[str]:
    """A user's script runs whole, because its lines may share variables and a working folder."""
    if settings := settings_of(task):
        return oracle_steps(settings)
    script = read_text(task.oracle)
    return [(script.partition("\n")[2] if script.startswith("#!") else script).strip()]
