"""The error for a task that only a real build gives as its author wrote it."""

from lorimer.core.errors import TaskError


class NeedsContainer(TaskError):
    """The task's image must be fetched or built."""


def make_container_error(reason: str) -> NeedsContainer:
    return NeedsContainer(
        f"{reason}, which needs a container: install Podman or Docker, or on a cluster set cluster.registry"
    )
