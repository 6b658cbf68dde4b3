"""The config's [sandbox] section."""

import re
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
)

from lorimer.core.section import (
    Section,
    VariableName,
)
from lorimer.tasks.network_policy import AllowedHost


def _mirror_rule(rule: str) -> str:
    if not re.fullmatch(r"[^\s=*]*\*=[^\s=*]+\*?|[^\s=*]+=[^\s=*]+", rule):
        raise ValueError(f"{rule!r} should be like python:*=mirror.example.com/python:*")
    return rule


class SandboxConfig(Section):
    command_seconds: PositiveFloat = 30
    """Time for one command."""
    memory_mb: int = Field(default=1024, ge=32)
    """Memory for one command, unless the task sets its own."""
    processes: int = Field(default=128, ge=8)
    """Processes at once."""
    file_mb: PositiveInt = 256
    """The largest file."""
    disk_mb: PositiveInt = 4096
    """All of an episode's files, unless the task sets `storage_mb`."""
    output_bytes: int = Field(default=2000, ge=16)
    """How much of a command's output the model sees, from its start and its end."""
    containers: Literal["auto", "podman", "docker", "none"] = "auto"
    """`"auto"`: Podman or else Docker, for tasks that need one; `"podman"` or `"docker"` for all tasks;
    or `"none"`, with which [the host's packages stand in](sandboxes.md#bubblewrap) for a task's."""
    mirrors: list[Annotated[str, AfterValidator(_mirror_rule)]] = Field(default_factory=list)
    """[rules](sandboxes.md#containers) that replace the names of images."""
    network: bool = False
    """Give local containers this machine's network, unless their task says `no-network`."""
    allowed_hosts: list[AllowedHost] = Field(default_factory=list)
    """Hosts that a sandbox may [reach through a proxy](sandboxes.md#network), if its task allows them too:
    names, `*.example.com`, addresses or ranges."""
    host_variables: list[VariableName] = Field(default_factory=list)
    """Variables that [any part of a task may ask for](harbor.md#host-variables). The agent can read them."""
    artifacts_mb: PositiveInt = 1024
    """All that an episode hands to a [separate verifier](harbor.md#a-separate-verifier)."""
    verifier_secrets: list[VariableName] = Field(default_factory=list)
    """Variables that [tests may ask for](harbor.md#host-variables)."""
