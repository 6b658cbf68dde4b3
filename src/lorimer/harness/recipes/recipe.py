"""This module defines a recipe, which says how to install and start a black-box harness.

docs/reference/harnesses.md explains each key.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, ValidationInfo, field_validator, model_validator

from lorimer.core.section import VariableName, must_match
from lorimer.harness.placeholders import (
    StrictTable,
    allow_placeholders,
    check_placeholders,
    fill_placeholders,
)
from lorimer.harness.recipes.install import Install, ensure_installed

# This is the profile of a harness that is named without one: it has its maker's own prompts and tools.
STOCK = "stock"

MCP_VARIABLES = ("MCP_CONFIG", "MCP_JSON", "MCP_TOML", "MCP_GEMINI", "MCP_OPENCODE")
# Lorimer sets these variables for a recipe's command, and fills them into its `env` and `files`.
VARIABLES = (
    "GATEWAY_URL",
    "EPISODE_KEY",
    "TASK_FILE",
    "HARNESS_DIR",
    "HARNESS_HOME",
    "CONTEXT_TOKENS",
    "COMPACTION_TOKENS",
    "REPLY_TOKENS",
    "COMMAND_MS",
    "SKILLS_DIR",
    *MCP_VARIABLES,
)
_COMMAND_VARIABLES = ("COMMAND", "COMMAND_IN_JSON")
_DOWNLOADING_LAUNCHERS = ("npx", "uvx", "bunx", "pnpx")


def _check_inside_home(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
        raise ValueError(f"{name!r} must be a relative path inside the harness's home")
    return name


_Value = Annotated[str, must_match(r"[^\x00]*", "free of NULs")]
_Command = Annotated[str, must_match(r"(?u:\s*[^\s\x00])[^\x00]*", "a command")]
_HomePath = Annotated[str, AfterValidator(_check_inside_home)]
_ServerName = Annotated[str, must_match(r"[\w-]+", "a server's name")]


class RecipeMcpServer(StrictTable):
    """This is an MCP server that a recipe gives its harness in every task."""

    command: _Value | None = None
    args: list[_Value] = Field(default_factory=list)
    env: dict[VariableName, _Value] = Field(default_factory=dict)
    url: Annotated[str, must_match(r"https?://\S+", "an address")] | None = None

    @model_validator(mode="after")
    def _check_command_or_url(self) -> Self:
        has_both_or_neither = bool(self.command) == bool(self.url)
        has_stray_settings = self.url and (self.args or self.env)
        if has_both_or_neither or has_stray_settings:
            raise ValueError("a server has a command, with any args and env, or else a url")
        if PurePosixPath(self.command or "").name in _DOWNLOADING_LAUNCHERS:
            raise ValueError(
                f"{self.command} would download in each episode; put the package in [install], "
                "and name its program under ${HARNESS_DIR}/bin"
            )
        return self


class TextReplies(StrictTable):
    """These replies run a command and finish, in a harness that offers no tools and parses text."""

    command: Annotated[str, allow_placeholders(_COMMAND_VARIABLES, needs_one_of=_COMMAND_VARIABLES)]
    finish: str = "Done"

    def write_command(self, command: str) -> str:
        """Return the reply that runs this command."""
        escaped = json.dumps(command, ensure_ascii=False)[1:-1]
        return fill_placeholders(self.command, {"COMMAND": command, "COMMAND_IN_JSON": escaped})


class Recipe(StrictTable):
    """A recipe is one profile of a recipe file, merged with whatever that file extends."""

    format: Literal[1] = 1
    version: str | None = None
    command: _Command
    """The bash script that starts the harness in the sandbox."""
    install: Install = Install()
    secrets: list[VariableName] = Field(default_factory=list)
    """The names of variables to pass on from the host. A recipe never holds their values."""
    env: dict[VariableName, _Value] = Field(default_factory=dict)
    files: dict[_HomePath, str] = Field(default_factory=dict)
    """The texts to write under the harness's home, by their paths."""
    mcp_servers: dict[_ServerName, RecipeMcpServer] = Field(default_factory=dict)
    sse_bridge: list[_Value] = Field(default_factory=list)
    """A command that makes an SSE server look like a stdio server, for a harness without that transport."""
    shell_tool: str | None = None
    """The harness's tool that runs a command, through which an oracle demonstrates for the warm start."""
    text_replies: TextReplies | None = None
    """The replies through which an oracle demonstrates, if the harness has no `shell_tool`."""
    finish_command: str | None = None
    """A command with which such a demonstration tells the harness to finish."""
    memory_mb: PositiveInt = 512
    """The memory that the harness needs on top of the task's limit."""
    start_seconds: float = Field(default=300, gt=0, allow_inf_nan=False)
    """The time that the harness may take to make its first model call."""
    hold_seconds: float = Field(default=0, ge=0, allow_inf_nan=False)
    """The time for which a model call may be held while the prefix cache is full."""

    @property
    def full_version(self) -> str:
        """The version that results show: the recipe's own, or else its image or its packages."""
        install = self.install
        wheels = [f"{wheel.name} ({wheel.sha256[:8]})" for wheel in install.wheels]
        programs = [*install.npm, *install.pip, *wheels] or install.conda
        return self.version or install.image or " ".join(programs) or "unversioned"

    @property
    def takes_mcp_servers(self) -> bool:
        """Whether the recipe hands MCP servers to its harness."""
        return _mentions_any([self.command, self.env, self.files], MCP_VARIABLES)

    @property
    def takes_skills(self) -> bool:
        """Whether the recipe hands a task's skills to its harness."""
        return _mentions_any([self.command, self.env, self.files], ["SKILLS_DIR"])

    def install_programs(self) -> Path | None:
        """Install the harness's programs unless they are cached, and return their folder, if it has any."""
        return ensure_installed(self.install)

    def portable(self) -> "Recipe":
        """Return a copy without this machine's paths, so that it compares equal on any machine."""
        return self.model_copy(update={"install": self.install.portable()})

    @field_validator("env")
    @classmethod
    def _check_env_placeholders(cls, env: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        for text in env.values():
            check_placeholders(text, _list_allowed_variables(info))
        return env

    @field_validator("files")
    @classmethod
    def _check_no_file_is_a_folder(cls, files: dict[str, str]) -> dict[str, str]:
        paths = set(map(PurePosixPath, files))
        folders = {parent for path in paths for parent in path.parents}
        clashes = paths & folders
        if clashes:
            raise ValueError(f"{min(clashes)} is both a file and a folder")
        return files

    @field_validator("mcp_servers")
    @classmethod
    def _check_servers_reach_harness(
        cls, servers: dict[str, RecipeMcpServer], info: ValidationInfo
    ) -> dict[str, RecipeMcpServer]:
        check_placeholders(str(servers), _list_allowed_variables(info))
        values = [info.data.get(key) for key in ("command", "env", "files")]
        if servers and not _mentions_any(values, MCP_VARIABLES):
            raise ValueError(f"nothing hands them to the harness; use one of {', '.join(MCP_VARIABLES)}")
        return servers


def _list_allowed_variables(info: ValidationInfo) -> list[str]:
    return [*VARIABLES, *info.data.get("secrets", ())]


def _mentions_any(values: Sequence[object], variables: Sequence[str]) -> bool:
    text = str(values)
    return any(re.search(rf"\b{name}\b", text) for name in variables)
