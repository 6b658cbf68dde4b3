"""This module talks to a task's MCP servers through the official client."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import groupby
from typing import Any

from mcp import Client, MCPError, types

from lorimer.core.concurrency import gather_or_cancel
from lorimer.core.errors import TaskError, first_line
from lorimer.core.images import Image, UnusableImage, describe_omission, read_base64_image
from lorimer.core.redaction import mask_secrets, redact
from lorimer.gateway.conversation import Tool
from lorimer.harness.mcp.transports import TransportFactory
from lorimer.harness.tool_result import ToolResult, cut_around_images
from lorimer.sandbox.commands import TIMED_OUT, OutputBuffer
from lorimer.sandbox.network.pipes import ProcessLauncher, open_launcher
from lorimer.sandbox.protocol import CommandResult, Sandbox
from lorimer.tasks.harbor.task_file import McpServer

START_SECONDS = 60
_MAX_TOOL_PAGES = 100
_MAX_IMAGES_PER_RESULT = 16

# Each failure reaches the model or the user in our words, so the package's tracebacks are not printed too.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class McpConnection:
    """A connection leads to one server, and starts to connect as soon as it is created.

    Once the server has started, `tools` and `instructions` hold what it announced. `variables` are the
    sandbox's environment variables.
    """

    def __init__(
        self, server: McpServer, launcher: ProcessLauncher, output_bytes: int, secrets: Mapping[str, str]
    ) -> None:
        self.server = server
        self.variables = launcher.variables
        self.tools: list[Tool] = []
        self.instructions = ""
        self._output_bytes = output_bytes
        self._mask = partial(mask_secrets, secrets=secrets)
        self._transports = TransportFactory(server, launcher)
        self._client: Client | None = None
        self._failure = ""
        self._started_or_failed = asyncio.Event()
        # The client gets a task of its own, because it cancels its opener when its transport fails.
        self._connection_task = asyncio.create_task(self._keep_open())

    async def wait_for_start(self) -> str | None:
        """Wait for the server to start. Return None if it has, and otherwise the reason."""
        try:
            await asyncio.wait_for(self._started_or_failed.wait(), START_SECONDS)
        except TimeoutError:
            self._failure = f"it did not answer within {START_SECONDS} s"
        if self._client:
            return None
        reasons = "; ".join(filter(None, [self._failure, await self._transports.read_diagnostics()]))
        return redact(f"its MCP server {self.server.name} did not start: {self._mask(reasons)}")

    async def call(self, tool: str, arguments: Mapping[str, Any], seconds: float) -> CommandResult:
        """Call a tool. A failure is returned as a result for the model to read, like a failed command."""
        started = time.monotonic()
        if self._client is None:
            return CommandResult(f"the server {self.server.name} has stopped", exit_code=1)
        try:
            async with asyncio.timeout(seconds):
                result = await self._client.call_tool(tool, dict(arguments))
            parts = await asyncio.to_thread(_render_result, result)  # It decodes any images.
            exit_code = int(result.is_error)
        except TimeoutError:
            return CommandResult(f"[stopped after {seconds:g} s]", TIMED_OUT, seconds)
        except Exception as error:  # The server decides what it sends, so the client may raise anything.
            parts = [_describe_error(error)]
            exit_code = 1

        images = tuple(part for part in parts if isinstance(part, Image))
        output = cut_around_images(self._join_parts(parts), images, self._cut)
        return ToolResult(output, exit_code, time.monotonic() - started, images)

    async def close(self) -> None:
        self._connection_task.cancel()
        await asyncio.wait([self._connection_task])

    def _join_parts(self, parts: Sequence[str | Image]) -> str:
        """Return the parts as lines. Texts are masked together, since a secret may run over several."""
        lines = []
        for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
            joined = "\n".join(part if isinstance(part, str) else part.reference for part in run)
            lines.append(self._mask(joined) if is_text else joined)
        return "\n".join(lines)

    def _cut(self, text: str) -> str:
        output = OutputBuffer(self._output_bytes)
        output.add(text.encode(errors="replace"))
        return output.result(exit_code=0).output

    async def _keep_open(self) -> None:
        """Connect, list the tools, and hold the client open until it fails or is closed."""
        try:
            async with AsyncExitStack() as stack:
                client = await self._handshake(stack)
                self.tools = [tool.with_text(self._mask) for tool in await _list_tools(client)]
                self.instructions = self._mask(client.instructions or "")
                self._client = client
                self._started_or_failed.set()
                await asyncio.Future()  # until `close` cancels this task
        except Exception as error:
            self._failure = _describe_error(error)
        finally:
            self._client = None
            self._started_or_failed.set()

    async def _handshake(self, stack: AsyncExitStack) -> Client:
        """Open a client. The older handshake is tried first, because some servers crash on the newer one."""

        def make_client(mode: str) -> Client:
            # Checking a result would run the server's own schema, patterns and all, on this machine.
            return Client(self._transports.open(), mode=mode, cache=None, validate_tool_results=False)

        try:
            return await stack.enter_async_context(make_client("legacy"))
        except Exception as error:
            cause = _unwrap_group(error)
            was_refused = isinstance(cause, MCPError) and cause.code != types.CONNECTION_CLOSED
            if not was_refused:
                raise
        return await stack.enter_async_context(make_client("auto"))


@asynccontextmanager
async def connect_all(
    sandbox: Sandbox,
    servers: Sequence[McpServer],
    output_bytes: int,
    secrets: Mapping[str, str],
    must_start: bool,
) -> AsyncIterator[list[McpConnection]]:
    """Yield a connection to each server that starts. With `must_start`, raise TaskError if one does not."""
    async with open_launcher(sandbox) as launcher, AsyncExitStack() as stack:
        connections = [McpConnection(server, launcher, output_bytes, secrets) for server in servers]
        for connection in connections:
            stack.push_async_callback(connection.close)
        problems = await gather_or_cancel(connection.wait_for_start() for connection in connections)
        if must_start and any(problems):
            raise TaskError("; ".join(filter(None, problems)))
        yield [connection for connection, problem in zip(connections, problems, strict=True) if not problem]


async def _list_tools(client: Client) -> list[Tool]:
    if client.server_capabilities.tools is None:
        return []
    tools: dict[str, Tool] = {}  # by name, because a server that ignores the cursor repeats its page
    cursor = None
    for _ in range(_MAX_TOOL_PAGES):
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            # In JSON Schema a missing `required` means none, but a Tool would then need all its arguments.
            schema = {"type": "object", "properties": {}, "required": [], **tool.input_schema}
            tools[tool.name] = Tool(tool.name, (tool.description or "").strip(), schema)
        cursor = page.next_cursor
        if not cursor:
            break
    return list(tools.values())


def _render_result(result: types.CallToolResult) -> list[str | Image]:
    """Return a tool's result as the texts and images that the model will be shown."""
    if not result.content and result.structured_content is not None:
        return [json.dumps(result.structured_content, ensure_ascii=False)]

    parts: list[str | Image] = []
    image_count = 0
    for block in result.content:
        data = _find_image_data(block)
        if data is None:
            parts.append(_render_block(block))
            continue
        image_count += 1
        try:
            if image_count > _MAX_IMAGES_PER_RESULT:
                raise UnusableImage(f"a result may have {_MAX_IMAGES_PER_RESULT} images")
            parts.append(read_base64_image(data))
        except UnusableImage as error:
            parts.append(describe_omission(error))
    return parts


def _find_image_data(block: types.ContentBlock) -> str | None:
    match block:
        case types.ImageContent():
            return block.data
        case types.EmbeddedResource(
            resource=types.BlobResourceContents(blob=blob, mime_type=str(media_type))
        ):
            return blob if media_type.startswith("image/") else None
    return None


def _render_block(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return str(block.uri)
    return f"[{block.type}, which is not shown]"


def _unwrap_group(error: BaseException) -> BaseException:
    """Return the first error inside any nested exception groups."""
    return _unwrap_group(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _describe_error(error: Exception) -> str:
    cause = _unwrap_group(error)
    if isinstance(cause, MCPError):
        return cause.message
    return first_line(Exception(cause)) or type(cause).__name__
