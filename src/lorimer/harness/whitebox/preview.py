"""This module shows what a model would be sent under a white-box harness, with made-up replies."""

import asyncio
from collections.abc import Sequence

from lorimer.gateway.conversation import Message, Purpose, Request, Tool, ToolCall
from lorimer.harness.whitebox.agent import Agent
from lorimer.harness.whitebox.options import AgentOptions
from lorimer.harness.whitebox.tools import ToolSet
from lorimer.sandbox.protocol import CommandResult

# This is enough for every built-in level to act, so that two harnesses can be compared line by line.
_MIN_TURNS = 7
_FAILING_TURN = 2
_TEXT_BY_PURPOSE = {"plan": "(its plan)", "check": "(its answer)", "summary": "(its summary)"}


def preview_calls(options: AgentOptions, instruction: str) -> list[tuple[Request, Message]]:
    """Return each request and reply of an episode that is long enough to show every part of the harness."""
    tool_set = ToolSet(options, variant=0)
    tool_turns = max(options.turns_needed - 1, _MIN_TURNS)
    calls: list[tuple[Request, Message]] = []

    async def call_model(messages: Sequence[Message], tools: Sequence[Tool], purpose: Purpose) -> Message:
        turn = sum(request.purpose == "act" for request, _ in calls) + 1
        if purpose == "act" and turn <= tool_turns:
            command = "cat missing.txt" if turn == _FAILING_TURN else f"echo turn {turn}"
            call = ToolCall(tool_set.shell_name, {"command": command}, f"call{turn}")
            reply = Message("assistant", "", (call,))
        else:
            reply = Message("assistant", _TEXT_BY_PURPOSE.get(purpose, "Done"))
        calls.append((Request(list(messages), tuple(tools), purpose=purpose), reply))
        return reply

    agent = Agent(options, tool_set, call_model, _pretend_to_run)
    asyncio.run(agent.run(instruction, max_turns=tool_turns + 1))
    return calls


async def _pretend_to_run(command: str) -> CommandResult:
    if command.startswith("cat "):
        return CommandResult("cat: missing.txt: No such file or directory", 1)
    return CommandResult(command.removeprefix("echo "), 0)
