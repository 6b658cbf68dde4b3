"""This module is the schema of task.toml, in Harbor's versions 1.0 to 1.4. `TaskFile` is the whole file."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from lorimer.core import input_limits
from lorimer.tasks.harbor.values import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    format_as_written,
)
from lorimer.tasks.network_policy import AllowedHost, NetworkPolicy

_MEGABYTES_PER_UNIT = {"K": 1 / 1024, "M": 1, "G": 1024}
_SIZE = r"(?i)^\d{1,12}(\.\d+)? ?[KMG]i?B?$"

NetworkMode = Literal["public", "no-network", "allowlist"]
_EnvTable = dict[str, Annotated[str, BeforeValidator(format_as_written)]]


class _Table(BaseModel):
    """A _Table accepts undeclared keys, and reports each as something that no sandbox provides."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    def iter_unmet_needs(self, prefix: str) -> Iterator[str]:
        for name, value in (self.model_extra or {}).items():
            if value:
                yield prefix + name


class Healthcheck(BaseModel, frozen=True):
    """A Healthcheck is a command that must succeed in the sandbox before the agent starts."""

    command: str
    interval_sec: NonNegativeFloat = 5
    timeout_sec: PositiveFloat = 30
    start_period_sec: NonNegativeFloat = 0
    start_interval_sec: NonNegativeFloat = 5
    retries: int = 3


class McpServer(BaseModel, frozen=True):
    """An McpServer offers tools to the agent, from a command in the sandbox or a URL that it can reach."""

    name: str
    transport: Literal["stdio", "sse", "streamable-http"] = "sse"
    url: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    command: str | None = None
    args: tuple[str, ...] = ()

    @field_validator("transport", mode="before")
    @classmethod
    def _accept_http_alias(cls, transport: object) -> object:
        return "streamable-http" if transport == "http" else transport

    @model_validator(mode="after")
    def _check_location(self) -> Self:
        needed = "command" if self.transport == "stdio" else "url"
        if not getattr(self, needed):
            raise ValueError(f"a server whose transport is {self.transport} needs a {needed}")
        return self


class Artifact(BaseModel, frozen=True):
    """An Artifact is a path that is copied from one of the task's services into a separate verifier."""

    source: str = Field(pattern=r"^[^\x00]+$")
    destination: str | None = None  # This is Harbor's name for its copy on the host, and Lorimer makes none.
    exclude: tuple[str, ...] = ()
    service: str = "main"

    @model_validator(mode="before")
    @classmethod
    def _accept_plain_path(cls, entry: object) -> object:
        return {"source": entry} if isinstance(entry, str) else entry

    @property
    def path(self) -> str:
        """Return the absolute path. As in `docker cp`, a relative source starts at the root."""
        return posixpath.normpath("/" + self.source.lstrip("/"))


class ServiceCommand(BaseModel, frozen=True, coerce_numbers_to_str=True):
    """A ServiceCommand runs in one of a task's services, as a `[[verifier.collect]]` hook does."""

    command: str
    service: str = "main"
    timeout_sec: PositiveFloat = 60
    user: str | None = None


class _NetworkTable(_Table):
    network_mode: NetworkMode | None = None
    allowed_hosts: list[AllowedHost] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_network_mode(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError('allowed_hosts needs network_mode = "allowlist"')
        return self

    @property
    def network(self) -> NetworkPolicy | None:
        """Return the policy that this table sets, if it sets one."""
        if self.network_mode is None:
            return None
        return NetworkPolicy(self.network_mode == "public", tuple(self.allowed_hosts))


class EnvironmentTable(_NetworkTable):
    """An EnvironmentTable is `[environment]`, which describes the agent's container."""

    docker_image: str | None = None
    os: str = "linux"
    workdir: str | None = None
    build_timeout_sec: PositiveFloat = 600
    allow_internet: bool | None = None
    cpus: PositiveFloat | None = None
    gpus: NonNegativeInt = 0
    gpu_types: list[str] = Field(default_factory=list)
    storage_mb: PositiveInt | None = None
    storage: str | None = Field(default=None, pattern=_SIZE)
    memory_mb: PositiveInt | None = None
    memory: str | None = Field(default=None, pattern=_SIZE)
    env: _EnvTable = Field(default_factory=dict)
    healthcheck: Healthcheck | None = None
    mcp_servers: list[McpServer] = Field(default_factory=list)
    skills_dir: str | None = None

    @field_validator("mcp_servers")
    @classmethod
    def _check_server_names(cls, servers: list[McpServer]) -> list[McpServer]:
        _check_names_differ(server.name for server in servers)
        return servers

    @property
    def network(self) -> NetworkPolicy | None:
        """Return the policy that `network_mode` sets, or else that of the older `allow_internet`."""
        older_policy = None if self.allow_internet is None else NetworkPolicy(self.allow_internet)
        return super().network or older_policy

    def iter_unmet_needs(self, prefix: str) -> Iterator[str]:
        yield from super().iter_unmet_needs(prefix)
        if self.os.lower() != "linux":
            yield f"{self.os} ({prefix}os)"


class PhaseTable(_NetworkTable):
    """A PhaseTable is `[agent]` or `[solution]`, and the base of `[verifier]`."""

    timeout_sec: PositiveFloat | None = None
    user: str | int | None = None
    env: _EnvTable = Field(default_factory=dict)


class VerifierEnvironmentTable(EnvironmentTable):
    """A VerifierEnvironmentTable is `[verifier.environment]`, the container of a separate verifier."""

    timeout_sec: PositiveFloat | None = None  # Some tasks put it here, where Harbor ignores it.


class VerifierTable(PhaseTable):
    """A VerifierTable is `[verifier]`, which says where and how the tests run."""

    environment_mode: Literal["shared", "separate"] | None = None
    environment: VerifierEnvironmentTable | None = None
    collect: list[ServiceCommand] = Field(default_factory=list)

    @model_validator(mode="after")
    def _infer_separate_mode(self) -> Self:
        if self.environment is not None:
            if self.environment_mode == "shared":
                raise ValueError('a verifier with an environment of its own cannot be "shared"')
            self.environment_mode = "separate"
        return self

    def iter_unmet_needs(self, prefix: str) -> Iterator[str]:
        yield from super().iter_unmet_needs(prefix)
        if self.environment:
            yield from self.environment.iter_unmet_needs(f"{prefix}environment.")


class StepTable(_Table):
    """A StepTable is one of the `[[steps]]` of a task with several instructions."""

    name: str = Field(pattern=r"^[^./\\\x00-\x1f][^/\\\x00-\x1f]*$")
    agent: PhaseTable = PhaseTable()
    verifier: VerifierTable = VerifierTable()
    min_reward: float | dict[str, float] | None = None
    healthcheck: Healthcheck | None = None
    artifacts: list[Artifact] = Field(default_factory=list)

    @property
    def min_reward_by_name(self) -> dict[str, float]:
        """Return `min_reward` as a table. A plain number applies to the entry called `reward`."""
        if isinstance(self.min_reward, float):
            return {"reward": self.min_reward}
        return self.min_reward or {}


class PackageTable(BaseModel):
    """A PackageTable is `[task]`, which is meant for Harbor's registry. Lorimer uses only its keywords."""

    name: Any = None
    version: Any = None
    description: Any = None
    authors: Any = None
    keywords: list[str] = Field(default_factory=list)


class TaskFile(BaseModel):
    """A TaskFile is the whole of task.toml."""

    schema_version: str | float = Field("1.4", validation_alias=AliasChoices("schema_version", "version"))
    source: str | None = None
    name: str | None = None
    description: str | None = None
    task: PackageTable = PackageTable()
    metadata: dict[str, Any] = Field(default_factory=dict)
    agent: PhaseTable = PhaseTable()
    verifier: VerifierTable = VerifierTable()
    solution: PhaseTable = PhaseTable()
    environment: EnvironmentTable = EnvironmentTable()
    steps: list[StepTable] = Field(default_factory=list, max_length=input_limits.TASK_STEPS)
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"
    artifacts: list[Artifact] = Field(default_factory=list)

    @field_validator("schema_version")
    @classmethod
    def _check_version(cls, version: str | float) -> str | float:
        if str(version).partition(".")[0] != "1":
            raise ValueError(f"{version} is not known; Lorimer reads 1.0 to 1.4")
        return version

    @field_validator("steps")
    @classmethod
    def _check_step_names(cls, steps: list[StepTable]) -> list[StepTable]:
        _check_names_differ(step.name for step in steps)
        return steps

    def iter_unmet_needs(self) -> Iterator[str]:
        """Yield each key that asks for something that no sandbox provides."""
        yield from self.environment.iter_unmet_needs("environment.")
        yield from self.agent.iter_unmet_needs("agent.")
        yield from self.verifier.iter_unmet_needs("verifier.")
        yield from self.solution.iter_unmet_needs("solution.")
        for step in self.steps:
            yield from step.iter_unmet_needs("steps.")
            yield from step.agent.iter_unmet_needs("steps.agent.")
            yield from step.verifier.iter_unmet_needs("steps.verifier.")


def _check_names_differ(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} are called {name[:80]}; give each a name of its own")


def parse_megabytes(size: str | None) -> int | None:
    """Return the megabytes in a size such as `2G`."""
    if size is None:
        return None
    amount, unit = re.split(r" ?(?=[KMG])", size.upper())
    return int(float(amount) * _MEGABYTES_PER_UNIT[unit[0]])
