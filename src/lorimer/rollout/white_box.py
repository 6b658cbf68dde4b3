"""Playing under one of our own harnesses, which sends only commands and tool calls into the sandbox."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from lorimer.core.errors import TaskError
from lorimer.gateway.conversation import Message, Purpose, Request, Tool
from lorimer.gateway.recording import BudgetSpent, ContextFull, Recording
from lorimer.harness.extensions import TaskExtensions, describe_skills
from lorimer.harness.whitebox.agent import Agent
from lorimer.harness.whitebox.options import AgentOptions
from lorimer.harness.whitebox.tools import ServerTool, ToolSet
from lorimer.rollout.outcome import HarnessResult
from lorimer.sandbox.protocol import CommandResult, Sandbox

if TYPE_CHECKING:
    from lorimer.harness.mcp.client import McpConnection


async def play_white_box(
    traits: AgentOptions,
    toolbox: ToolSet,
    recording: Recording,
    shell: "TimedShell",
    instruction: str,
    extensions: TaskExtensions,
    max_turns: int,
) -> HarnessResult:
    async def speak(messages: Sequence[Message], tools: Sequence[Tool], purpose: Purpose) -> Message:
        request = Request(list(messages), tuple(tools), max_tool_calls=1, purpose=purpose)
        return (await recording.complete(request)).message

    skills = await extensions.load_skills(shell.sandbox)
    async with extensions.connect(shell.sandbox) as connections:
        toolbox.add(
            [
                ServerTool(connection.server.name, tool, partial(shell.call_tool, connection, tool.name))
                for connection in connections
                for tool in connection.tools
            ]
        )
        notes = [*(connection.instructions for connection in connections), describe_skills(skills)]
        agent = Agent(traits, toolbox, speak, shell)
        try:
            ending = await agent.run(instruction, max_turns, notes)
        except ContextFull as full:
            # Other prompts are measured before a run starts, but these are known only in the sandbox.
            has_replied = any(message.role == "assistant" for message in agent.transcript)
            if (connections or skills) and extensions.is_first_step and not has_replied:
                raise TaskError(
                    f"its MCP tools and skills do not fit: {full}; raise episode.context_tokens"
                ) from full
            ending = "context full"
        except BudgetSpent as spent:
            ending = str(spent)
    return HarnessResult(ending, agent.transcript, agent.compactions)


class TimedShell:
    """Only tools spend the task's time. Waiting for the engine depends on its load, not on the policy."""

    def __init__(
        self, sandbox: Sandbox, slots: asyncio.Semaphore, command_seconds: float, total_seconds: float
    ) -> None:
        self.sandbox = sandbox
        self._slots = slots
        self._command_seconds = command_seconds
        self._seconds_left = total_seconds

    async def __call__(self, command: str) -> CommandResult:
        return await self._timed(partial(self.sandbox.run, command))

    async def call_tool(
        self, server: "McpConnection", tool: str, arguments: Mapping[str, Any]
    ) -> CommandResult:
        return await self._timed(partial(server.call, tool, arguments))

    async def _timed(self, run_within: Callable[[float], Awaitable[CommandResult]]) -> CommandResult:
        async with self._slots:
            result = await run_within(min(self._command_seconds, self._seconds_left))
        self._seconds_left -= result.seconds
        if self._seconds_left <= 0:
            raise BudgetSpent("out of time")
        return result
