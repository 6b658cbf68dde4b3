"""What a task is told that it goes without. The gate shows that it can be solved all the same."""

from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.network_policy import NetworkPolicy
from lorimer.tasks.task import Task


def everywhere(task: Task, granted: NetworkPolicy, is_online: bool) -> list[str]:
    caveats = []
    if task.asks_for_network and not is_online:
        given = "and gets only sandbox.allowed_hosts" if granted.allowed_hosts else "which is refused"
        caveats.append(f"it asks for the public network, {given} unless sandbox.network is set")
    policies = [policy for one in (task, *task.verifiers) for policy in one.network_policies]
    refused = sorted(
        {host for policy in policies for host in policy.allowed_hosts if not granted.allows(host)}
    )
    if refused:
        caveats.append(f"it asks for hosts that are not in sandbox.allowed_hosts: {', '.join(refused)}")
    return caveats


def on_this_machine(task: Task, limits: SandboxConfig, is_online: bool) -> list[str]:
    unlimited = ["its cpus are held to only in a pod"] if task.cpus else []
    return everywhere(task, NetworkPolicy(is_online, tuple(limits.allowed_hosts)), is_online) + unlimited
