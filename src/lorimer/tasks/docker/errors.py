"""This module defines the error for a task that only a real container can run as its author intended."""

from lorimer.core.errors import TaskError


class NeedsContainer(TaskError):
    """The task's image must be pulled or built."""


def make_container_error(reason: str) -> NeedsContainer:
    """Return the error that names what needs a container, and says how to get one."""
    return NeedsContainer(
        f"{reason}, which needs a container: install Podman or Docker, or on a cluster set cluster.registry"
    )
