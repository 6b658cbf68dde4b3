"""This module builds a rollout pod's manifest: the task's image and resources, and access to nothing else."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from lorimer.cluster.roles import apply_role
from lorimer.cluster.settings import ClusterConfig
from lorimer.cluster.stage_pod import GPU, StagePod, make_labels
from lorimer.core import mounts
from lorimer.core.errors import TaskError
from lorimer.core.redaction import collect_secrets, mask_secrets
from lorimer.sandbox.container.environment import SHELL_MB, select_volumes
from lorimer.sandbox.container.processes import starts_services
from lorimer.sandbox.host_variables import read_host_variables
from lorimer.sandbox.pods.harness_volume import COPY_DISK, UNPRIVILEGED, HarnessVolume
from lorimer.sandbox.protocol import HarnessRecipe
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.docker.compose import Sidecar
from lorimer.tasks.docker.image import Image
from lorimer.tasks.scripts import keeps_processes
from lorimer.tasks.task import Task

# Root needs these capabilities to act as other users. Pod Security's baseline allows them.
_USER_CAPABILITIES = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "KILL",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "NET_BIND_SERVICE",
]
_MAY_SWITCH_USERS = UNPRIVILEGED | {"capabilities": {"drop": ["ALL"], "add": _USER_CAPABILITIES}}
_HARNESS_DISK_MB = 4096
_SECRET_PREFIX = "LORIMER_HOST_"
_FILL_VOLUME = 'ls -A /.volume | read -r entry || cp -a "$0/." /.volume || true'


def build_pod_manifest(
    stage_pod: StagePod,
    image: Image,
    sidecars: Sequence[Sidecar],
    command: list[str],
    task: Task,
    recipe: HarnessRecipe | None,
    config: SandboxConfig,
    cluster: ClusterConfig,
    harness: HarnessVolume | None = None,
) -> dict[str, Any]:
    """Return the manifest of the pod for one episode, whose main container runs `command`."""
    resources = _build_resources(task, recipe, config, cluster)
    own_mounts: list[dict[str, Any]] = [
        {"name": name, "mountPath": path} for name, path in select_volumes(task).items()
    ]
    volume_names = [mount["name"] for mount in own_mounts] + list(_name_shared_volumes(task).values())
    volumes = [{"name": name, "emptyDir": {}} for name in volume_names]

    host_values = read_host_variables(task, config)
    init_containers = _build_volume_fillers(task, image, sidecars, resources)
    init_containers += [_build_sidecar(task, sidecar, resources, host_values) for sidecar in sidecars]
    if harness:
        own_mounts.insert(0, harness.build_mount())  # Another mount may lie inside this one.
        volumes.append(harness.build_volume())
    if harness and not harness.is_shared:
        resources["requests"]["ephemeral-storage"] = COPY_DISK
        init_containers.append(harness.build_copier(resources))

    gpus = {GPU: str(task.gpus)} if task.gpus else {}
    main_container = {
        "name": "task",
        "image": image.base,
        "imagePullPolicy": "IfNotPresent",  # Otherwise every episode would ask the registry.
        "command": command,
        "volumeMounts": own_mounts + _build_shared_mounts(task, "main"),
        "resources": resources | {"limits": resources["limits"] | gpus},
        "securityContext": _choose_security_context(task, image),
    }
    pod: dict[str, Any] = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"labels": make_labels("sandbox"), "ownerReferences": [stage_pod.owner_reference]},
        "spec": {
            "restartPolicy": "Never",
            # With 0, a pod's object would vanish under the kubelet, which crashed a kubelet of release 1.34.
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "hostname": "sandbox",
            "hostAliases": [
                {"ip": "127.0.0.1", "hostnames": [_normalize_host_name(name)]}
                for name in task.compose.host_names
            ],
            "imagePullSecrets": stage_pod.pull_secrets,
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
            "initContainers": init_containers,
            "containers": [main_container],
            "volumes": volumes,
            "tolerations": [{"key": GPU, "operator": "Exists"}] if task.gpus else [],
        },
    }
    pod = apply_role(pod, cluster.role("rollout"))
    _require_gpu_type(pod["spec"], task, cluster)
    return pod


def name_sidecar_container(task: Task, service: str) -> str:
    """Return the name of a sidecar's container. The cluster package relies on the prefix "once-"."""
    index = [sidecar.name for sidecar in task.sidecars].index(service)
    return f"once-{index}" if task.sidecars[index].runs_once else f"service-{index}"


def _build_resources(
    task: Task, recipe: HarnessRecipe | None, config: SandboxConfig, cluster: ClusterConfig
) -> dict[str, Any]:
    memory_mb = (task.memory_mb or config.memory_mb) + SHELL_MB
    disk_mb = task.storage_mb or config.disk_mb
    if recipe:
        memory_mb += recipe.memory_mb
        disk_mb += _HARNESS_DISK_MB
    requested_cpus = task.cpus or cluster.sandbox_cpus
    max_cpus = max(requested_cpus, task.cpus or 1)

    return {
        "requests": {
            "cpu": f"{round(requested_cpus * 1000)}m",
            "memory": f"{memory_mb}Mi",
            # A limit with no request would be requested in full, and few episodes write much.
            "ephemeral-storage": "0",
        },
        "limits": {
            "cpu": f"{round(max_cpus * 1000)}m",
            "memory": f"{memory_mb}Mi",
            "ephemeral-storage": f"{disk_mb}Mi",
        },
    }


def _choose_security_context(task: Task, image: Image) -> dict[str, Any]:
    # With a registry the image is the task's real one, whose root may expect to act as it does in Docker.
    is_real_image = image.user is not None
    switches_users = task.starts_as_root or starts_services(task, image) or keeps_processes(task)
    context: dict[str, Any] = dict(_MAY_SWITCH_USERS if is_real_image or switches_users else UNPRIVILEGED)

    # If the image's user is unknown it is left alone, since a phase without a user must run as that one.
    if task.starts_as_root and image.user:
        context |= {"runAsUser": 0, "runAsGroup": 0}
    return context


def _build_sidecar(
    task: Task, sidecar: Sidecar, resources: dict[str, Any], host_values: Mapping[str, str]
) -> dict[str, Any]:
    """Return a sidecar as an init container that keeps running. The next starts once its probe has passed.

    A value of the host's is not written into the spec. Kubernetes fills it in from its Secret.
    """
    names_by_value = {value: name for name, value in host_values.items()}
    longest_first = sorted(names_by_value, key=len, reverse=True)
    # The last alternative is a literal dollar sign, which Kubernetes needs to have doubled.
    special_text = re.compile("|".join(map(re.escape, [*longest_first, "$"])))
    used_variables: set[str] = set()

    def substitute(match: re.Match[str]) -> str:
        if match[0] not in names_by_value:
            return "$$"
        variable = names_by_value[match[0]]
        used_variables.add(variable)
        return f"$({_SECRET_PREFIX}{variable})"

    env = [
        {"name": name, "value": special_text.sub(substitute, value)} for name, value in sidecar.env.items()
    ]
    command = [special_text.sub(substitute, word) for word in sidecar.entrypoint or ()]
    arguments = [special_text.sub(substitute, word) for word in sidecar.command or ()]
    container = {
        "name": name_sidecar_container(task, sidecar.name),
        "image": sidecar.image,
        "imagePullPolicy": "IfNotPresent",
        "command": command,
        "args": arguments,
        "env": [*map(_build_secret_variable, sorted(used_variables)), *env],
        "workingDir": sidecar.workdir or "",
        "volumeMounts": _build_shared_mounts(task, sidecar.name),
        "resources": {**resources, "requests": resources["requests"] | {"cpu": "10m", "memory": "64Mi"}},
        "securityContext": _MAY_SWITCH_USERS,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if sidecar.runs_once:
        return container

    container["restartPolicy"] = "Always"
    if sidecar.probe:
        probe_text = " ".join(sidecar.probe)
        if mask_secrets(probe_text, collect_secrets()) != probe_text:
            raise TaskError(
                f"the healthcheck of {sidecar.name} holds a secret, which a pod's spec would store"
            )
        container["startupProbe"] = {
            "exec": {"command": sidecar.probe},
            "periodSeconds": 1,
            "timeoutSeconds": 30,
            "failureThreshold": round(sidecar.start_seconds) + 1,
        }
    return container


def _build_secret_variable(variable: str) -> dict[str, Any]:
    secret = mounts.find_secret_with_key(variable)
    if secret is None:
        raise TaskError(f"a sidecar asks for {variable}, which must be a key of one of cluster.secrets")
    return {
        "name": _SECRET_PREFIX + variable,
        "valueFrom": {"secretKeyRef": {"name": secret, "key": variable}},
    }


def _name_shared_volumes(task: Task) -> dict[str, str]:
    """Return the pod's name for each volume of the task's compose file."""
    return {mount.source: f"shared-{index}" for index, mount in enumerate(task.compose.volumes)}


def _build_shared_mounts(task: Task, service: str) -> list[dict[str, Any]]:
    names = _name_shared_volumes(task)
    return [
        {"name": names[mount.source], "mountPath": mount.target, "readOnly": mount.is_read_only}
        for mount in task.compose.volumes
        if mount.service == service
    ]


def _build_volume_fillers(
    task: Task, image: Image, sidecars: Sequence[Sidecar], resources: dict[str, Any]
) -> list[dict[str, Any]]:
    """Return init containers that fill each empty volume with what an image has there, as Docker does."""
    images = {"main": image.base} | {sidecar.name: sidecar.image for sidecar in sidecars}
    names = _name_shared_volumes(task)
    return [
        {
            "name": f"once-volume-{index}",
            "image": images[mount.service],
            "imagePullPolicy": "IfNotPresent",
            "command": ["sh", "-c", _FILL_VOLUME, mount.target],
            "volumeMounts": [{"name": names[mount.source], "mountPath": "/.volume"}],
            "resources": resources,
            "securityContext": _MAY_SWITCH_USERS,
        }
        for index, mount in enumerate(task.compose.volumes)
    ]


def _require_gpu_type(spec: dict[str, Any], task: Task, cluster: ClusterConfig) -> None:
    """Narrow a pod's node affinity, which its role may have set, to the GPU types that its task accepts."""
    if not (task.gpus and task.gpu_types):
        return

    wanted_types = {name.lower() for name in task.gpu_types}
    label_sets = [labels for name, labels in cluster.gpu_types.items() if name.lower() in wanted_types]
    if not label_sets:
        raise TaskError(
            f"it asks for a GPU of type {' or '.join(task.gpu_types)}; "
            "give the labels of such nodes in cluster.gpu_types"
        )

    if not all(label_sets):  # A type with no labels is on every node with a GPU.
        return

    node_affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    required = node_affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
    # A node must match any one term, so each of the role's terms is paired with each type.
    terms = []
    for term in required.get("nodeSelectorTerms") or [{}]:
        for labels in label_sets:
            expressions = [{"key": key, "operator": "In", "values": [value]} for key, value in labels.items()]
            terms.append(term | {"matchExpressions": [*term.get("matchExpressions", ()), *expressions]})
    required["nodeSelectorTerms"] = terms


def _normalize_host_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name.lower()):
        raise TaskError(f"a pod cannot have a host called {name}; rename that service")
    return name.lower()
