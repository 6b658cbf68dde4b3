"""What a task adds to any harness: MCP servers and skills."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from lorimer.harness.skills import Skill, read_skills
from lorimer.sandbox.host_variables import fill_host_variables, read_host_variables
from lorimer.sandbox.protocol import Sandbox
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.task_file import McpServer
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.harness.whitebox.mcp_client import Connection


@dataclass(frozen=True)
class Extensions:
    """A task's servers and skills, for one step.

    In the first step, a server that does not start is the task's failure. In a later one the agent may have
    broken it, so the step is played without that server and scored.
    """

    servers: tuple[McpServer, ...]
    skills_dir: str | None
    is_first_step: bool
    output_bytes: int
    secrets: Mapping[str, str]  # the host's variables that the task is given

    @classmethod
    def of(cls, task: Task, config: SandboxConfig, is_first_step: bool) -> Self:
        servers = fill_host_variables(task, config).mcp_servers
        return cls(
            servers, task.skills_dir, is_first_step, config.output_bytes, read_host_variables(task, config)
        )

    async def skills_in(self, sandbox: Sandbox) -> list[Skill]:
        return await read_skills(sandbox, self.skills_dir) if self.skills_dir else []

    @asynccontextmanager
    async def connected(self, sandbox: Sandbox) -> AsyncIterator[list["Connection"]]:
        """Yield a connection to each server. Stdio servers run in the sandbox until the block ends."""
        if not self.servers:
            yield []
            return
        from lorimer.harness.whitebox.mcp_client import (
            connect_all,  # The mcp package takes seconds to import.
        )

        async with connect_all(
            sandbox, self.servers, self.output_bytes, self.secrets, self.is_first_step
        ) as connections:
            yield connections
