"""A recipe says how to install and start a black-box harness. docs/reference/harnesses.md has the format."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, ValidationInfo, field_validator, model_validator

from lorimer.core.section import VariableName, must_match
from lorimer.harness.placeholders import Table, check_variables

STOCK = "stock"
MCP_VARIABLES = ("MCP_CONFIG", "MCP_JSON", "MCP_TOML")
VARIABLES = (
    *("GATEWAY_URL", "EPISODE_KEY", "TASK_FILE", "HARNESS_DIR", "HARNESS_HOME"),
    *("CONTEXT_TOKENS", "REPLY_TOKENS", "COMMAND_MS", "SKILLS_DIR", *MCP_VARIABLES),
)


def _inside_home(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
        raise ValueError(f"{name!r} must be a relative path inside the harness's home")
    return name


def _mentions(texts: Sequence[object], variables: Sequence[str]) -> bool:
    return any(re.search(rf"\b{name}\b", str(texts)) for name in variables)


_Package = Annotated[str, must_match(r"[^-\s\x00][^\x00]*", "a package")]
_Value = Annotated[str, must_match(r"[^\x00]*", "free of NULs")]


class Wheel(Table):
    location: str
    sha256: str

    @property
    def name(self) -> str:
        return PurePosixPath(self.location).name


class Install(Table):
    """Packages, or else an `image` with the programs at `path`."""

    conda: list[_Package] = Field(default_factory=list)
    npm: list[_Package] = Field(default_factory=list)
    pip: list[_Package] = Field(default_factory=list)
    wheels: list[Wheel] = Field(default_factory=list)
    image: Annotated[str, must_match(r"\w[\w./:@-]*", "an image's name")] | None = None
    path: Annotated[str, must_match(r"(/[\w.+-]+)+", "an absolute path")] = "/programs"

    @property
    def packages(self) -> list[str]:
        return [*self.conda, *self.npm, *self.pip, *(wheel.name for wheel in self.wheels)]

    @property
    def digest(self) -> str:
        """A hash of what is installed, which tags the harness's image."""
        content = self.portable().model_dump_json(exclude_defaults=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def portable(self) -> "Install":
        """The same on any machine."""
        wheels = [wheel.model_copy(update={"location": wheel.name}) for wheel in self.wheels]
        return self.model_copy(update={"wheels": wheels})

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if self.image and self.packages:
            raise ValueError("it is an image or packages, not both")
        return self


class McpServer(Table):
    command: _Value | None = None
    args: list[_Value] = Field(default_factory=list)
    env: dict[VariableName, _Value] = Field(default_factory=dict)
    url: Annotated[str, must_match(r"https?://\S+", "an address")] | None = None

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if bool(self.command) == bool(self.url) or (self.url and (self.args or self.env)):
            raise ValueError("a server has a command, with any args and env, or else a url")
        if PurePosixPath(self.command or "").name in ("npx", "uvx", "bunx", "pnpx"):
            raise ValueError(
                f"{self.command} would download in each episode; put the package in [install], "
                "and name its program under ${HARNESS_DIR}/bin"
            )
        return self


class Recipe(Table):
    """One profile of a recipe file."""

    format: Literal[1] = 1
    version: str | None = None
    command: Annotated[str, must_match(r"(?u:\s*[^\s\x00])[^\x00]*", "a command")]
    install: Install = Install()
    secrets: list[VariableName] = Field(default_factory=list)
    env: dict[VariableName, _Value] = Field(default_factory=dict)
    files: dict[Annotated[str, AfterValidator(_inside_home)], str] = Field(default_factory=dict)
    mcp_servers: dict[Annotated[str, must_match(r"[\w-]+", "a server's name")], McpServer] = Field(
        default_factory=dict
    )
    sse_bridge: list[_Value] = Field(default_factory=list)
    shell_tool: str | None = None
    finish_command: str | None = None
    memory_mb: PositiveInt = 512
    start_seconds: float = Field(default=300, gt=0, allow_inf_nan=False)

    @property
    def full_version(self) -> str:
        install = self.install
        wheels = [f"{wheel.name} ({wheel.sha256[:8]})" for wheel in install.wheels]
        programs = [*install.npm, *install.pip, *wheels] or install.conda
        return self.version or install.image or " ".join(programs) or "unversioned"

    @property
    def takes_mcp_servers(self) -> bool:
        return _mentions([self.command, self.env, self.files], MCP_VARIABLES)

    @property
    def takes_skills(self) -> bool:
        return _mentions([self.command, self.env, self.files], ["SKILLS_DIR"])

    def install_programs(self) -> Path | None:
        """Install the harness's programs unless they are cached, and return their folder, if it has any."""
        from lorimer.harness.recipes.install import installed

        return installed(self.install)

    def portable(self) -> "Recipe":
        return self.model_copy(update={"install": self.install.portable()})

    @field_validator("env")
    @classmethod
    def _variables_exist(cls, env: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        for text in env.values():
            check_variables(text, (*VARIABLES, *info.data.get("secrets", ())))
        return env

    @field_validator("files")
    @classmethod
    def _files_fit_together(cls, files: dict[str, str]) -> dict[str, str]:
        paths = set(map(PurePosixPath, files))
        if both := paths.intersection(parent for path in paths for parent in path.parents):
            raise ValueError(f"{min(both)} is both a file and a folder")
        return files

    @field_validator("mcp_servers")
    @classmethod
    def _harness_hears_of_them(
        cls, servers: dict[str, McpServer], info: ValidationInfo
    ) -> dict[str, McpServer]:
        check_variables(str(servers), (*VARIABLES, *info.data.get("secrets", ())))
        texts = [info.data.get(key) for key in ("command", "env", "files")]
        if servers and not _mentions(texts, MCP_VARIABLES):
            raise ValueError(f"nothing hands them to the harness; use one of {', '.join(MCP_VARIABLES)}")
        return servers
