"""Playing under one of our own harnesses, which sends only commands into the sandbox."""

import asyncio
from collections.abc import Sequence

from lorimer.gateway.budget import BudgetSpent
from lorimer.gateway.conversation import Message, Purpose, Request, Tool
from lorimer.gateway.recording import ContextFull, Recording
from lorimer.harness.agent import Agent
from lorimer.harness.tools import Toolbox
from lorimer.harness.traits import Traits
from lorimer.rollout.outcome import Outcome
from lorimer.sandbox.base import CommandResult, Sandbox


async def play_white_box(
    traits: Traits,
    toolbox: Toolbox,
    recording: Recording,
    shell: "TimedShell",
    instruction: str,
    max_turns: int,
) -> Outcome:
    async def speak(messages: Sequence[Message], tools: Sequence[Tool], purpose: Purpose) -> Message:
        request = Request(list(messages), tuple(tools), max_tool_calls=1, purpose=purpose)
        return (await recording.complete(request)).message

    agent = Agent(traits, toolbox, speak, shell)
    try:
        ending = await agent.run(instruction, max_turns)
    except ContextFull:
        ending = "context full"
    except BudgetSpent as spent:
        ending = str(spent)
    return Outcome(ending, agent.transcript, agent.compactions)


class TimedShell:
    """Only commands spend the task's time. Waiting for the engine depends on its load, not on the policy."""

    def __init__(
        self, sandbox: Sandbox, slots: asyncio.Semaphore, command_seconds: float, total_seconds: float
    ) -> None:
        self._sandbox = sandbox
        self._slots = slots
        self._command_seconds = command_seconds
        self._seconds_left = total_seconds

    async def __call__(self, command: str) -> CommandResult:
        async with self._slots:
            result = await self._sandbox.run(command, min(self._command_seconds, self._seconds_left))
        self._seconds_left -= result.seconds
        if self._seconds_left <= 0:
            raise BudgetSpent("out of time")
        return result
