"""What a task is told that it goes without. The gate shows that it can be solved all the same."""

from lorimer.tasks.harbor import Task


def everywhere(task: Task, is_online: bool) -> list[str]:
    caveats = ["its artifacts are not collected"] if task.has_artifacts else []
    if task.asks_for_network and not is_online:
        caveats.append("it asks for the public network, which is refused unless sandbox.network is set")
    return caveats


def on_this_machine(task: Task, is_online: bool) -> list[str]:
    unlimited = ["its cpus are held to only in a pod"] if task.cpus else []
    return everywhere(task, is_online) + unlimited
