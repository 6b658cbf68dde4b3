"""This module defines the config's [sandbox] section."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from lorimer.core.section import Section, VariableName
from lorimer.tasks.network_policy import AllowedHost


def _check_mirror_rule(rule: str) -> str:
    if not re.fullmatch(r"[^\s=*]*\*=[^\s=*]+\*?|[^\s=*]+=[^\s=*]+", rule):
        raise ValueError(f"{rule!r} should be like python:*=mirror.example.com/python:*")
    return rule


class SandboxConfig(Section):
    command_seconds: PositiveFloat = 30
    """A command is stopped after this many seconds."""
    memory_mb: int = Field(default=1024, ge=32)
    """A command may use this much memory, unless the task sets its own limit."""
    processes: int = Field(default=128, ge=8)
    """A sandbox may run this many processes at once."""
    file_mb: PositiveInt = 256
    """No file in a sandbox may grow larger than this."""
    disk_mb: PositiveInt = 4096
    """An episode's files may take this much disk in all, unless the task sets `storage_mb`."""
    output_bytes: int = Field(default=2000, ge=16)
    """The model sees this much of a command's output, half from its start and half from its end."""
    containers: Literal["auto", "podman", "docker", "none"] = "auto"
    """With `"auto"`, a task that needs a container runs in Podman, or else Docker. With `"podman"` or
    `"docker"`, every task runs in that program. With `"none"`, no task does, and
    [the host's packages stand in](sandboxes.md#bubblewrap) for a task's."""
    mirrors: list[Annotated[str, AfterValidator(_check_mirror_rule)]] = Field(default_factory=list)
    """These [rules](sandboxes.md#containers) replace the names of images."""
    network: bool = False
    """If true, local containers get this machine's network, unless their task says `no-network`."""
    allowed_hosts: list[AllowedHost] = Field(default_factory=list)
    """A sandbox may [reach these hosts through a proxy](sandboxes.md#network), if its task allows them too.
    An entry is a name, a pattern such as `*.example.com`, an address or a range."""
    host_variables: list[VariableName] = Field(default_factory=list)
    """Any part of a task [may ask for these variables](harbor.md#host-variables) of the host.
    The agent can read them."""
    artifacts_mb: PositiveInt = 1024
    """An episode may hand this much in all to a [separate verifier](harbor.md#a-separate-verifier)."""
    verifier_secrets: list[VariableName] = Field(default_factory=list)
    """A task's tests [may ask for these variables](harbor.md#host-variables) of the host."""
