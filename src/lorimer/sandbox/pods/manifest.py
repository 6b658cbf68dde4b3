"""What a rollout pod is: the task's image and resources, and no way to anything else."""

import re
from collections.abc import Sequence
from typing import Any

from lorimer.cluster.images import harness_image
from lorimer.cluster.roles import dressed
from lorimer.cluster.settings import ClusterConfig
from lorimer.cluster.site import Site, labels_of
from lorimer.errors import TaskError
from lorimer.recipes.recipe import PROGRAMS_MOUNT, Recipe
from lorimer.sandbox.container.sandbox import OWN_FOLDERS, SHELL_MB
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.compose import Sidecar, host_names
from lorimer.tasks.dockerfile import Image
from lorimer.tasks.harbor import Task
from lorimer.tasks.tests_text import keeps_processes

_UNPRIVILEGED = {"allowPrivilegeEscalation": False, "privileged": False, "capabilities": {"drop": ["ALL"]}}
# What root needs to act as other users. Pod Security's baseline allows them.
_OVER_USERS = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETPCAP", "SETUID", "NET_BIND_SERVICE"]
_WITH_USERS = _UNPRIVILEGED | {"capabilities": {"drop": ["ALL"], "add": _OVER_USERS}}
_HARNESS_DISK_MB = 4096


def pod_manifest(
    site: Site,
    image: Image,
    sidecars: Sequence[Sidecar],
    command: list[str],
    task: Task,
    recipe: Recipe | None,
    limits: SandboxConfig,
    cluster: ClusterConfig,
) -> dict[str, Any]:
    memory = f"{(task.memory_mb or limits.memory_mb) + (recipe.memory_mb if recipe else 0) + SHELL_MB}Mi"
    cpus = task.cpus or cluster.sandbox_cpus
    disk = {
        "ephemeral-storage": f"{(task.storage_mb or limits.disk_mb) + (_HARNESS_DISK_MB if recipe else 0)}Mi"
    }
    resources = {  # a limit with no request would be requested too, and few episodes write much
        "requests": {"cpu": f"{round(cpus * 1000)}m", "memory": memory, **dict.fromkeys(disk, "0")},
        "limits": {"cpu": f"{round(max(cpus, task.cpus or 1) * 1000)}m", "memory": memory, **disk},
    }
    shared = {"resources": resources, "securityContext": _UNPRIVILEGED}
    mounts: list[dict[str, Any]] = [{"name": name, "mountPath": path} for name, path in OWN_FOLDERS.items()]
    before = [_sidecar(at, sidecar, resources) for at, sidecar in enumerate(sidecars)]
    rights = _WITH_USERS if task.users or image.entrypoint or keeps_processes(task) else _UNPRIVILEGED
    # If the image's user is unknown it stays, since a phase without a user must run as that one.
    rights = rights | ({"runAsUser": 0, "runAsGroup": 0} if task.users and image.user else {})
    if recipe and (recipe.install.packages or recipe.install.image):
        mounts.append({"name": "programs", "mountPath": PROGRAMS_MOUNT, "readOnly": True})
        before.append(
            {
                "name": "harness",
                "image": recipe.install.image or harness_image(site.image, recipe.install),
                "command": ["cp", "-dR", f"{recipe.install.path}/.", PROGRAMS_MOUNT],
                "volumeMounts": [{"name": "programs", "mountPath": PROGRAMS_MOUNT}],
                "terminationMessagePolicy": "FallbackToLogsOnError",
                **shared,
            }
        )
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"labels": labels_of("sandbox"), "ownerReferences": [site.as_owner]},
        "spec": {
            "restartPolicy": "Never",
            # With 0, a pod's object would vanish under the kubelet, which crashed one of release 1.34.
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "hostname": "sandbox",
            "hostAliases": [
                {"ip": "127.0.0.1", "hostnames": [_host_name(one)]} for one in host_names(sidecars)
            ],
            "imagePullSecrets": site.pull_secrets,
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
            "initContainers": before,
            "containers": [
                {
                    "name": "task",
                    "image": image.base,
                    "imagePullPolicy": "IfNotPresent",  # or every rollout would ask the registry
                    "command": command,
                    "volumeMounts": mounts,
                    "resources": resources,
                    "securityContext": rights,
                }
            ],
            "volumes": [{"name": mount["name"], "emptyDir": {}} for mount in mounts],
        },
    }
    return dressed(pod, cluster.role("rollout"))


def _sidecar(rank: int, sidecar: Sidecar, resources: dict[str, Any]) -> dict[str, Any]:
    """An init container that stays: the next one, and the task's, start once its probe has passed."""

    def plain(words: list[str] | None) -> list[str]:
        return [word.replace("$", "$$") for word in words or ()]

    container = {
        "name": f"service-{rank}",
        "image": sidecar.image,
        "imagePullPolicy": "IfNotPresent",
        "restartPolicy": "Always",
        "command": plain(sidecar.entrypoint),
        "args": plain(sidecar.command),
        "env": [{"name": name, "value": value.replace("$", "$$")} for name, value in sidecar.env.items()],
        "workingDir": sidecar.workdir or "",
        "resources": {**resources, "requests": resources["requests"] | {"cpu": "10m", "memory": "64Mi"}},
        "securityContext": _WITH_USERS,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    probe = {"periodSeconds": 1, "timeoutSeconds": 30, "failureThreshold": round(sidecar.start_seconds) + 1}
    return container | (
        {"startupProbe": {"exec": {"command": sidecar.probe}, **probe}} if sidecar.probe else {}
    )


def _host_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name.lower()):
        raise TaskError(f"a pod cannot have a host called {name}; rename that service")
    return name.lower()
