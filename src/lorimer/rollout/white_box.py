"""This module runs a white-box harness: Lorimer's own agent loop, in this process.

The loop calls the gateway directly, without HTTP. Only its commands and tool calls go into the sandbox.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from lorimer.core.errors import TaskError
from lorimer.core.images import Image
from lorimer.gateway.conversation import Message, Purpose, Request, Tool
from lorimer.gateway.recording import BudgetSpent, ContextFull, Recording
from lorimer.harness.extensions import TaskExtensions, describe_skills, find_screen, take_first_screenshot
from lorimer.harness.whitebox.agent import Agent
from lorimer.harness.whitebox.options import AgentOptions
from lorimer.harness.whitebox.tools import ServerTool, ToolSet
from lorimer.sandbox.protocol import CommandResult, Sandbox

if TYPE_CHECKING:
    from lorimer.harness.mcp.client import McpConnection


class TimedShell:
    """A TimedShell runs an agent's commands and MCP tools, and raises BudgetSpent when its time is up.

    Only tools spend the task's time. Waiting for the engine depends on its load, and not on the policy.
    """

    def __init__(
        self, sandbox: Sandbox, semaphore: asyncio.Semaphore, command_seconds: float, total_seconds: float
    ) -> None:
        self.sandbox = sandbox
        self._semaphore = semaphore
        self._command_seconds = command_seconds
        self._seconds_left = total_seconds

    async def __call__(self, command: str) -> CommandResult:
        return await self._run_timed(partial(self.sandbox.run, command))

    async def call_tool(
        self, connection: "McpConnection", tool: str, arguments: Mapping[str, Any]
    ) -> CommandResult:
        return await self._run_timed(partial(connection.call, tool, arguments))

    async def start_screen(self, screen: "McpConnection") -> Image:
        """Return the first screenshot. Starting the screen spends none of the task's time."""
        async with self._semaphore:
            return await take_first_screenshot(screen)

    async def _run_timed(
        self, run_with_timeout: Callable[[float], Awaitable[CommandResult]]
    ) -> CommandResult:
        async with self._semaphore:
            result = await run_with_timeout(min(self._command_seconds, self._seconds_left))
        self._seconds_left -= result.seconds
        if self._seconds_left <= 0:
            raise BudgetSpent("out of time")
        return result


async def run_white_box(
    options: AgentOptions,
    tool_set: ToolSet,
    recording: Recording,
    shell: TimedShell,
    instruction: str,
    extensions: TaskExtensions,
    max_turns: int,
) -> tuple[str, Agent]:
    """Run the agent loop on an instruction. Return how it ended, and the agent with its transcript."""

    async def call_model(messages: Sequence[Message], tools: Sequence[Tool], purpose: Purpose) -> Message:
        request = Request(list(messages), tuple(tools), max_tool_calls=1, purpose=purpose)
        reply = await recording.complete(request)
        return reply.message

    skills = await extensions.load_skills(shell.sandbox)
    async with extensions.connect(shell.sandbox) as connections:
        screen = find_screen(extensions.screen, connections)
        screenshot = None
        if screen:
            tool_set.connect_screen(partial(shell.call_tool, screen))
            try:
                screenshot = await shell.start_screen(screen)
            except TaskError:
                if extensions.is_first_step:  # In a later step, the agent may have broken it.
                    raise

        server_tools = [
            ServerTool(connection.server.name, tool, partial(shell.call_tool, connection, tool.name))
            for connection in connections
            if connection is not screen
            for tool in connection.tools
        ]
        tool_set.add(server_tools)
        notes = [*(connection.instructions for connection in connections), describe_skills(skills)]

        agent = Agent(options, tool_set, call_model, shell)
        try:
            ending = await agent.run(instruction, max_turns, notes, screenshot)
        except ContextFull as overflow:
            # Prompts are measured before a run starts, but MCP tools and skills show only in the sandbox.
            has_replied = any(message.role == "assistant" for message in agent.transcript)
            is_first_prompt = extensions.is_first_step and not has_replied
            if is_first_prompt and (connections or skills):
                additions = "tools and first screenshot" if screen else "MCP tools and skills"
                raise TaskError(
                    f"its {additions} do not fit: {overflow}; raise episode.context_tokens"
                ) from overflow
            ending = "context full"
        except BudgetSpent as spent:
            ending = str(spent)
    return ending, agent
