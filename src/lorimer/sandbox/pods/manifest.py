"""What a rollout pod is: the task's image and resources, and no way to anything else."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from lorimer.cluster.images import harness_image
from lorimer.cluster.roles import apply_role
from lorimer.cluster.settings import ClusterConfig
from lorimer.cluster.stage_pod import GPU, StagePod, make_labels
from lorimer.core import mounts
from lorimer.core.errors import TaskError
from lorimer.core.redaction import collect_secrets, mask_secrets
from lorimer.sandbox.container.entrypoint import starts_services
from lorimer.sandbox.container.environment import SHELL_MB, own_folders
from lorimer.sandbox.host_variables import read_host_variables
from lorimer.sandbox.protocol import PROGRAMS_MOUNT, HarnessRecipe
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.docker.compose import Sidecar
from lorimer.tasks.docker.image import Image
from lorimer.tasks.scripts import keeps_processes
from lorimer.tasks.task import Task

_UNPRIVILEGED = {"allowPrivilegeEscalation": False, "privileged": False, "capabilities": {"drop": ["ALL"]}}
# What root needs to act as other users. Pod Security's baseline allows them.
_OVER_USERS = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETPCAP", "SETUID", "NET_BIND_SERVICE"]
_WITH_USERS = _UNPRIVILEGED | {"capabilities": {"drop": ["ALL"], "add": _OVER_USERS}}
_HARNESS_DISK_MB = 4096
_SECRET_PREFIX = "LORIMER_HOST_"
_FILL_VOLUME = 'ls -A /.volume | read -r entry || cp -a "$0/." /.volume || true'


def pod_manifest(
    site: StagePod,
    image: Image,
    sidecars: Sequence[Sidecar],
    command: list[str],
    task: Task,
    recipe: HarnessRecipe | None,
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
    own_mounts: list[dict[str, Any]] = [
        {"name": name, "mountPath": path} for name, path in own_folders(task).items()
    ]
    secrets = read_host_variables(task, limits)
    before = _volume_fillers(task, image, sidecars, shared | {"securityContext": _WITH_USERS})
    before += [_sidecar(task, sidecar, resources, secrets) for sidecar in sidecars]
    # With a registry the image is the task's real one, whose root may expect to act as it does in Docker.
    is_real = image.user is not None
    acts_as_others = task.starts_as_root or starts_services(task, image) or keeps_processes(task)
    rights = _WITH_USERS if is_real or acts_as_others else _UNPRIVILEGED
    # If the image's user is unknown it stays, since a phase without a user must run as that one.
    rights = rights | ({"runAsUser": 0, "runAsGroup": 0} if task.starts_as_root and image.user else {})
    if recipe and (recipe.install.packages or recipe.install.image):
        own_mounts.append({"name": "programs", "mountPath": PROGRAMS_MOUNT, "readOnly": True})
        before.append(
            {
                "name": "harness",
                "image": recipe.install.image or harness_image(site.image, recipe.install.digest),
                "command": ["cp", "-dR", f"{recipe.install.path}/.", PROGRAMS_MOUNT],
                "volumeMounts": [{"name": "programs", "mountPath": PROGRAMS_MOUNT}],
                "terminationMessagePolicy": "FallbackToLogsOnError",
                **shared,
            }
        )
    volumes = [mount["name"] for mount in own_mounts] + list(_volume_names(task).values())
    gpus = {GPU: str(task.gpus)} if task.gpus else {}
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"labels": make_labels("sandbox"), "ownerReferences": [site.owner_reference]},
        "spec": {
            "restartPolicy": "Never",
            # With 0, a pod's object would vanish under the kubelet, which crashed one of release 1.34.
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "hostname": "sandbox",
            "hostAliases": [
                {"ip": "127.0.0.1", "hostnames": [_host_name(one)]} for one in task.compose.host_names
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
                    "volumeMounts": own_mounts + _shared_mounts(task, "main"),
                    "resources": resources | {"limits": resources["limits"] | gpus},
                    "securityContext": rights,
                }
            ],
            "volumes": [{"name": name, "emptyDir": {}} for name in volumes],
            **_gpu_placement(task, cluster),
        },
    }
    return apply_role(pod, cluster.role("rollout"))


def container_of(task: Task, service: str) -> str:
    """Return the name of a sidecar's container. cluster/state.py knows the prefix of those that run once."""
    rank, sidecar = next((rank, one) for rank, one in enumerate(task.sidecars) if one.name == service)
    return f"once-{rank}" if sidecar.runs_once else f"service-{rank}"


def _sidecar(
    task: Task, sidecar: Sidecar, resources: dict[str, Any], secrets: Mapping[str, str]
) -> dict[str, Any]:
    """An init container that stays: the next one, and the task's, start once its probe has passed.

    A value of the host's is not written into the spec. Kubernetes fills it in from its Secret.
    """
    used: set[str] = set()
    names = {value: name for name, value in secrets.items()}
    special = re.compile("|".join(map(re.escape, [*sorted(names, key=len, reverse=True), "$"])))

    def reference(found: re.Match[str]) -> str:
        if found[0] not in names:
            return "$$"
        used.add(names[found[0]])
        return f"$({_SECRET_PREFIX}{names[found[0]]})"

    env = [{"name": name, "value": special.sub(reference, value)} for name, value in sidecar.env.items()]
    command = [special.sub(reference, word) for word in sidecar.entrypoint or ()]
    arguments = [special.sub(reference, word) for word in sidecar.command or ()]
    container = {
        "name": container_of(task, sidecar.name),
        "image": sidecar.image,
        "imagePullPolicy": "IfNotPresent",
        "command": command,
        "args": arguments,
        "env": [*map(_from_secret, sorted(used)), *env],
        "workingDir": sidecar.workdir or "",
        "volumeMounts": _shared_mounts(task, sidecar.name),
        "resources": {**resources, "requests": resources["requests"] | {"cpu": "10m", "memory": "64Mi"}},
        "securityContext": _WITH_USERS,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if sidecar.runs_once:
        return container
    container["restartPolicy"] = "Always"
    if sidecar.probe:
        probe = " ".join(sidecar.probe)
        if mask_secrets(probe, collect_secrets()) != probe:
            raise TaskError(
                f"the healthcheck of {sidecar.name} holds a secret, which a pod's spec would store"
            )
        timing = {
            "periodSeconds": 1,
            "timeoutSeconds": 30,
            "failureThreshold": round(sidecar.start_seconds) + 1,
        }
        container["startupProbe"] = {"exec": {"command": sidecar.probe}, **timing}
    return container


def _from_secret(variable: str) -> dict[str, Any]:
    secret = mounts.find_secret_with_key(variable)
    if secret is None:
        raise TaskError(f"a sidecar asks for {variable}, which must be a key of one of cluster.secrets")
    return {
        "name": _SECRET_PREFIX + variable,
        "valueFrom": {"secretKeyRef": {"name": secret, "key": variable}},
    }


def _volume_names(task: Task) -> dict[str, str]:
    return {mount.source: f"shared-{rank}" for rank, mount in enumerate(task.compose.volumes)}


def _shared_mounts(task: Task, service: str) -> list[dict[str, Any]]:
    names = _volume_names(task)
    return [
        {"name": names[mount.source], "mountPath": mount.target, "readOnly": mount.is_read_only}
        for mount in task.compose.volumes
        if mount.service == service
    ]


def _volume_fillers(
    task: Task, image: Image, sidecars: Sequence[Sidecar], common: dict[str, Any]
) -> list[dict[str, Any]]:
    """As in Docker, an empty volume starts with what an image has at its place."""
    images = {"main": image.base} | {sidecar.name: sidecar.image for sidecar in sidecars}
    return [
        {
            "name": f"once-volume-{rank}",
            "image": images[mount.service],
            "imagePullPolicy": "IfNotPresent",
            "command": ["sh", "-c", _FILL_VOLUME, mount.target],
            "volumeMounts": [{"name": _volume_names(task)[mount.source], "mountPath": "/.volume"}],
            **common,
        }
        for rank, mount in enumerate(task.compose.volumes)
    ]


def _gpu_placement(task: Task, cluster: ClusterConfig) -> dict[str, Any]:
    if not task.gpus:
        return {}
    placement: dict[str, Any] = {"tolerations": [{"key": GPU, "operator": "Exists"}]}
    if not task.gpu_types:
        return placement
    wanted = {name.lower() for name in task.gpu_types}
    choices = [labels for name, labels in cluster.gpu_types.items() if name.lower() in wanted]
    if not choices:
        raise TaskError(
            f"it asks for a GPU of type {' or '.join(task.gpu_types)}; "
            "give the labels of such nodes in cluster.gpu_types"
        )
    if all(choices):  # A type with no labels is on every node with a GPU.
        terms = [
            {
                "matchExpressions": [
                    {"key": key, "operator": "In", "values": [value]} for key, value in labels.items()
                ]
            }
            for labels in choices
        ]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        placement["affinity"] = {"nodeAffinity": required}
    return placement


def _host_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name.lower()):
        raise TaskError(f"a pod cannot have a host called {name}; rename that service")
    return name.lower()
