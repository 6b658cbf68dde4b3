"""This module compares what a task asks of its sandbox with what it gets: limits, GPUs and the network.

A caveat is a warning that a task runs without something that it asked for. Such a task is still usable,
since the gate shows that it can be solved all the same.
"""

from lorimer.core.errors import TaskError
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.network_policy import NetworkPolicy
from lorimer.tasks.task import Task


def apply_task_limits(task: Task, config: SandboxConfig) -> SandboxConfig:
    """Return the config with the task's own limits. A task may use all of its storage for one file."""
    changes = {
        "memory_mb": task.memory_mb or config.memory_mb,
        "disk_mb": task.storage_mb or config.disk_mb,
        "file_mb": max(task.storage_mb or 0, config.file_mb),
    }
    return config.model_copy(update=changes)


def refuse_gpus(task: Task) -> None:
    if task.gpus:
        raise TaskError("it asks for a GPU (environment.gpus), which only a pod on a cluster can be given")


def list_network_caveats(task: Task, granted: NetworkPolicy, is_online: bool) -> list[str]:
    """Return a warning for the network access that the task asks for and the user has not `granted`."""
    caveats = []
    if task.asks_for_network and not is_online:
        given = "and gets only sandbox.allowed_hosts" if granted.allowed_hosts else "which is refused"
        caveats.append(f"it asks for the public network, {given} unless sandbox.network is set")

    policies = [policy for part in (task, *task.verifiers) for policy in part.network_policies]
    requested_hosts = {host for policy in policies for host in policy.allowed_hosts}
    refused_hosts = sorted(host for host in requested_hosts if not granted.allows(host))
    if refused_hosts:
        caveats.append(f"it asks for hosts that are not in sandbox.allowed_hosts: {', '.join(refused_hosts)}")
    return caveats


def list_local_caveats(task: Task, config: SandboxConfig, is_online: bool) -> list[str]:
    """Return the warnings for a task that runs on this machine, under bubblewrap or in a container."""
    granted = NetworkPolicy(is_online, tuple(config.allowed_hosts))
    caveats = list_network_caveats(task, granted, is_online)
    if task.cpus:
        caveats.append("its cpus limit is enforced only in a pod")
    return caveats
