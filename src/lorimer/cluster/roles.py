"""This module applies the settings under `cluster.roles` to pod manifests."""

from typing import Any

from lorimer.cluster.pod_patch import merge_patch
from lorimer.cluster.settings import Role, Toleration, Volume
from lorimer.core import mounts

_CA_FOLDER = "/etc/lorimer/authorities"
_CACHE_FOLDER = "/var/cache/lorimer-models"
_CA_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "AWS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
)
_IMAGE_USER_ID = 1000


def apply_role(pod: dict[str, Any], role: Role) -> dict[str, Any]:
    """Change a pod or a pod template in place, and return it.

    The role's volume mounts, variables and resource requests go to the first container. Its patch is
    merged last.
    """
    apply_role_keys(pod, role)
    pod["spec"] = merge_patch(pod["spec"], role.patch)
    return pod


def apply_role_keys(pod: dict[str, Any], role: Role) -> None:
    """Apply all of a role but its patch to a pod, in place."""
    metadata = pod["metadata"]
    metadata["labels"] = role.labels | metadata["labels"]
    if role.annotations:
        metadata["annotations"] = role.annotations | metadata.get("annotations", {})

    spec = pod["spec"]
    fields = {
        "nodeSelector": role.node_selector,
        "priorityClassName": role.priority_class,
        "schedulerName": role.scheduler,
        "serviceAccountName": role.service_account,
        "runtimeClassName": role.runtime_class,
    }
    spec |= {key: value for key, value in fields.items() if value}
    _add_missing(spec, "tolerations", [_build_toleration(toleration) for toleration in role.tolerations])
    _add_missing(spec, "imagePullSecrets", [{"name": name} for name in role.pull_secrets])

    container = spec["containers"][0]
    container["resources"]["requests"] |= build_requests(role)
    variables = [{"name": name, "value": value} for name, value in build_variables(role).items()]
    _add_missing(container, "env", variables)

    for index, volume in enumerate(list_volumes(role)):
        name = f"role-{index}"
        mount = {"name": name, "mountPath": volume.path, "readOnly": not volume.writable}
        _add_missing(spec, "volumes", [{"name": name, **_build_volume_source(volume)}])
        _add_missing(container, "volumeMounts", [mount])

    if role.model_cache:  # a new volume belongs to root, so the image's user could not write to it
        security = spec.setdefault("securityContext", {})
        security.update(fsGroup=_IMAGE_USER_ID, fsGroupChangePolicy="OnRootMismatch")


def list_volumes(role: Role) -> list[Volume]:
    """Return the role's volumes, including those for its CA bundle and its model cache."""
    volumes = list(role.volumes)
    if role.ca_bundle:
        config_map, _ = parse_ca_bundle(role)
        volumes.append(Volume(path=_CA_FOLDER, config_map=config_map))
    if role.model_cache:
        volumes.append(Volume(path=_CACHE_FOLDER, claim=role.model_cache, writable=True))
    return volumes


def parse_ca_bundle(role: Role) -> tuple[str, str]:
    """Return the ConfigMap and the key that hold the role's CA bundle."""
    config_map, _, key = str(role.ca_bundle).partition("/")
    return config_map, key or "ca.crt"


def build_variables(role: Role) -> dict[str, str]:
    """Return the environment variables that point programs at the role's CA bundle and model cache."""
    variables: dict[str, str] = {}
    if role.ca_bundle:
        _, key = parse_ca_bundle(role)
        variables |= dict.fromkeys(_CA_VARIABLES, f"{_CA_FOLDER}/{key}")
    if role.model_cache:
        variables["HF_HOME"] = f"{_CACHE_FOLDER}/hub"
        variables[mounts.MODEL_CACHE_VARIABLE] = f"{_CACHE_FOLDER}/store"
    return variables


def build_requests(role: Role) -> dict[str, str]:
    """Return the resource requests that the role sets, in Kubernetes' names and units."""
    requests = {
        "cpu": f"{round(role.cpus * 1000)}m" if role.cpus else None,
        "memory": role.memory,
        "ephemeral-storage": role.disk,
    }
    return {resource: amount for resource, amount in requests.items() if amount}


def _add_missing(parent: dict[str, Any], key: str, items: list[Any]) -> None:
    """Extend the list `parent[key]` with those of the items that it lacks."""
    if items:
        present = parent.get(key, [])
        parent[key] = [*present, *(item for item in items if item not in present)]


def _build_toleration(toleration: Toleration) -> dict[str, Any]:
    fields = toleration.model_dump(exclude={"seconds"}, exclude_none=True)
    if toleration.seconds is not None:
        fields["tolerationSeconds"] = toleration.seconds
    return fields


def _build_volume_source(volume: Volume) -> dict[str, Any]:
    if volume.claim:
        return {"persistentVolumeClaim": {"claimName": volume.claim}}
    if volume.secret:
        return {"secret": {"secretName": volume.secret}}
    return {"configMap": {"name": volume.config_map}}
