"""What a task adds to any harness: MCP servers and skills."""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from shlex import quote
from typing import TYPE_CHECKING, Self
from xml.sax.saxutils import escape

import yaml

from lorimer.sandbox.host_variables import fill_host_variables, read_host_variables
from lorimer.sandbox.protocol import Sandbox
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.task_file import McpServer
from lorimer.tasks.task import Task

_READ_SECONDS = 60
_READ_BYTES = 4 << 20
_LONGEST_DESCRIPTION = 1024  # as in the Agent Skills specification
_FRONT_MATTER = re.compile(r"\ufeff?\s*---\s*\n(.*?)\n---", re.DOTALL)
_ONE_LINE_FIELD = re.compile(r"^(name|description): +(.*)", re.MULTILINE)
# Prints each skill's path and the start of its text, with bash's builtins alone.
# The first NUL sets them apart from whatever the shell has printed as it started.
_PRINT_SKILLS = """printf '\\0' && for path in "$PWD"/*/SKILL.md; do
    [[ -f $path ]] || continue
    text=; read -r -N 8000 text <"$path"; printf '%s\\0%s\\0' "$path" "$text"
done 2>/dev/null"""


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    path: PurePosixPath  # of its SKILL.md, in the sandbox


async def read_skills(sandbox: Sandbox, folder: str) -> list[Skill]:
    """As in Harbor, a folder that is not there holds no skills."""
    result = await sandbox.run(f"cd -- {quote(folder)} && {_PRINT_SKILLS}", _READ_SECONDS, _READ_BYTES)
    fields = result.output.split("\0")[1:]
    return [_skill(PurePosixPath(path), text) for path, text in zip(fields[::2], fields[1::2], strict=False)]


def _skill(path: PurePosixPath, text: str) -> Skill:
    """A skill without readable front matter is still listed, under its folder's name."""
    found = _FRONT_MATTER.match(text)
    front_matter = found[1] if found else ""
    try:
        # This loader reads every value as text, so a skill may be called `no` or `2024`.
        values = yaml.load(front_matter, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        # Authors often leave a description that holds a colon unquoted, which YAML does not allow.
        values = dict(_ONE_LINE_FIELD.findall(front_matter))
    entries = values.items() if isinstance(values, dict) else ()
    texts = {key: " ".join(value.split()) for key, value in entries if isinstance(value, str)}
    description = texts.get("description", "")[:_LONGEST_DESCRIPTION]
    return Skill(texts.get("name") or path.parent.name, description, path)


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


if TYPE_CHECKING:
    from lorimer.harness.mcp.client import McpConnection


@dataclass(frozen=True)
class TaskExtensions:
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
    def for_step(cls, task: Task, config: SandboxConfig, is_first_step: bool) -> Self:
        servers = fill_host_variables(task, config).mcp_servers
        return cls(
            servers, task.skills_dir, is_first_step, config.output_bytes, read_host_variables(task, config)
        )

    async def load_skills(self, sandbox: Sandbox) -> list[Skill]:
        return await read_skills(sandbox, self.skills_dir) if self.skills_dir else []

    @asynccontextmanager
    async def connect(self, sandbox: Sandbox) -> AsyncIterator[list["McpConnection"]]:
        """Yield a connection to each server. Stdio servers run in the sandbox until the block ends."""
        if not self.servers:
            yield []
            return
        from lorimer.harness.mcp.client import (
            connect_all,  # The mcp package takes seconds to import.
        )

        async with connect_all(
            sandbox, self.servers, self.output_bytes, self.secrets, self.is_first_step
        ) as connections:
            yield connections
