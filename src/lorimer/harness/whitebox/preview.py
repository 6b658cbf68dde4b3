"""What a model would be sent under a white-box harness, from an episode with made-up replies."""

import asyncio
from collections.abc import Sequence

from lorimer.gateway.conversation import Message, Purpose, Request, Tool, ToolCall
from lorimer.harness.whitebox.agent import Agent
from lorimer.harness.whitebox.options import AgentOptions
from lorimer.harness.whitebox.tools import ToolSet
from lorimer.sandbox.protocol import CommandResult

# Enough for every built-in level, so that two harnesses can be compared line by line.
_LEAST_TURNS = 7
_WORDS = {"plan": "(its plan)", "check": "(its answer)", "summary": "(its summary)"}


def preview_calls(traits: AgentOptions, instruction: str) -> list[tuple[Request, Message]]:
    """Each request and its reply. It goes on until every part of the harness has shown."""
    toolbox, calls = ToolSet(traits, 0), list[tuple[Request, Message]]()
    compacts_after = traits.kept_turns + traits.compact_every if traits.kept_turns else 0
    turns = max(compacts_after, traits.check_every or 0, _LEAST_TURNS)

    async def speak(messages: Sequence[Message], tools: Sequence[Tool], purpose: Purpose) -> Message:
        turn = sum(request.purpose == "act" for request, _ in calls) + 1
        reply = Message("assistant", _WORDS.get(purpose, "Done"))
        if purpose == "act" and turn <= turns:
            command = "cat missing.txt" if turn == 2 else f"echo turn {turn}"
            reply = Message(
                "assistant", "", (ToolCall(toolbox.shell_name, {"command": command}, f"call{turn}"),)
            )
        calls.append((Request(list(messages), tuple(tools), purpose=purpose), reply))
        return reply

    async def pretend(command: str) -> CommandResult:
        if command.startswith("cat "):
            return CommandResult("cat: missing.txt: No such file or directory", 1)
        return CommandResult(command.removeprefix("echo "), 0)

    asyncio.run(Agent(traits, toolbox, speak, pretend).run(instruction, turns + 1))
    return calls
