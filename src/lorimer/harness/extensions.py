"""This module handles what a task adds to any harness: MCP servers, a screen, and Agent Skills.

A skill is a folder with a SKILL.md, whose front matter has a name and a description.
"""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from shlex import quote
from typing import TYPE_CHECKING, Self
from xml.sax.saxutils import escape

import yaml

from lorimer.core.errors import TaskError
from lorimer.core.images import Image
from lorimer.harness.tool_result import get_attached_images
from lorimer.sandbox.host_variables import fill_host_variables, read_host_variables
from lorimer.sandbox.protocol import Sandbox
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.task_file import McpServer
from lorimer.tasks.screen.packing import SERVER_NAME
from lorimer.tasks.screen.settings import Screen
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.harness.mcp.client import McpConnection

_READ_TIMEOUT_SECONDS = 60
_SCREEN_START_SECONDS = 120
_MAX_READ_BYTES = 4 << 20
_MAX_DESCRIPTION_CHARACTERS = 1024  # as in the Agent Skills specification
_FRONT_MATTER = re.compile(r"\ufeff?\s*---\s*\n(.*?)\n---", re.DOTALL)
_ONE_LINE_FIELD = re.compile(r"^(name|description): +(.*)", re.MULTILINE)
# This script prints each skill's path and the start of its text, with bash's builtins alone.
# The first NUL sets them apart from whatever the shell has printed as it started.
_PRINT_SKILLS = """printf '\\0' && for path in "$PWD"/*/SKILL.md; do
    [[ -f $path ]] || continue
    text=; read -r -N 8000 text <"$path"; printf '%s\\0%s\\0' "$path" "$text"
done 2>/dev/null"""


@dataclass(frozen=True)
class Skill:
    """A skill is a set of instructions that the agent may choose to read."""

    name: str
    description: str
    path: PurePosixPath  # the path of its SKILL.md in the sandbox


@dataclass(frozen=True)
class TaskExtensions:
    """These are a task's MCP servers and skills, for one of its steps.

    In the first step, a server that does not start is the task's fault. In a later step the agent may have
    broken it, so that step runs without the server and is scored.
    """

    servers: tuple[McpServer, ...]
    skills_dir: str | None
    is_first_step: bool
    output_bytes: int  # a tool's result is cut to this size
    secrets: Mapping[str, str]  # the host's variables that the task is given, which are masked in results
    screen: Screen | None = None  # its server is among `servers`

    @classmethod
    def for_step(cls, task: Task, config: SandboxConfig, is_first_step: bool) -> Self:
        return cls(
            servers=fill_host_variables(task, config).mcp_servers,
            skills_dir=task.skills_dir,
            is_first_step=is_first_step,
            output_bytes=config.output_bytes,
            secrets=read_host_variables(task, config),
            screen=task.screen,
        )

    async def load_skills(self, sandbox: Sandbox) -> list[Skill]:
        """Read the task's skills from its sandbox. As in Harbor, a folder that is missing holds none."""
        if not self.skills_dir:
            return []
        command = f"cd -- {quote(self.skills_dir)} && {_PRINT_SKILLS}"
        result = await sandbox.run(command, _READ_TIMEOUT_SECONDS, _MAX_READ_BYTES)
        fields = result.output.split("\0")[1:]
        paths_and_texts = zip(fields[::2], fields[1::2], strict=False)
        return [_parse_skill(PurePosixPath(path), text) for path, text in paths_and_texts]

    @asynccontextmanager
    async def connect(self, sandbox: Sandbox) -> AsyncIterator[list["McpConnection"]]:
        """Yield a connection to each server. Stdio servers run in the sandbox until the block ends."""
        if not self.servers:
            yield []
            return
        # The mcp package takes seconds to import, and few tasks need it.
        from lorimer.harness.mcp.client import connect_all

        async with connect_all(
            sandbox, self.servers, self.output_bytes, self.secrets, must_start=self.is_first_step
        ) as connections:
            yield connections


def find_screen(screen: Screen | None, connections: Sequence["McpConnection"]) -> "McpConnection | None":
    """Return the connection to a task's screen. A task without one may have its own server of that name."""
    if screen is None:
        return None
    return next((connection for connection in connections if connection.server.name == SERVER_NAME), None)


async def take_first_screenshot(screen: "McpConnection") -> Image:
    """Start the screen, and return what it shows. Raise TaskError if it shows nothing."""
    result = await screen.call("screenshot", {}, _SCREEN_START_SECONDS)
    images = get_attached_images(result)
    if not images:
        raise TaskError(f"its screen gave no first screenshot: {result.output}")
    return images[0]


def _parse_skill(path: PurePosixPath, text: str) -> Skill:
    """Parse the start of a SKILL.md. Without readable front matter, a skill takes its folder's name."""
    match = _FRONT_MATTER.match(text)
    front_matter = match[1] if match else ""
    try:
        # This loader reads every value as text, so a skill may be called `no` or `2024`.
        values = yaml.load(front_matter, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        # Authors often leave a description that holds a colon unquoted, which YAML does not allow.
        values = dict(_ONE_LINE_FIELD.findall(front_matter))

    entries = values.items() if isinstance(values, dict) else ()
    fields = {key: " ".join(value.split()) for key, value in entries if isinstance(value, str)}
    name = fields.get("name") or path.parent.name
    description = fields.get("description", "")[:_MAX_DESCRIPTION_CHARACTERS]
    return Skill(name, description, path)


def describe_skills(skills: Sequence[Skill]) -> str:
    """List the skills for a model, in the form that the specification suggests."""
    if not skills:
        return ""
    entries = [
        f"<skill><name>{escape(skill.name)}</name><description>{escape(skill.description)}</description>"
        f"<location>{escape(str(skill.path))}</location></skill>"
        for skill in skills
    ]
    advice = "To use a skill, read the file at its location and follow it."
    return "\n".join([advice, "<available_skills>", *entries, "</available_skills>"])
