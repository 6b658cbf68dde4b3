"""Giving a pod what the config asks of its role."""

from typing import Any

from lorimer.cluster.settings import Role, Toleration, Volume
from lorimer.core import mounts

_CA_FOLDER, _CACHE_FOLDER = "/etc/lorimer/authorities", "/var/cache/lorimer-models"
_CA_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS", "PIP_CERT"),
)
_IMAGE_USER = 1000


def list_volumes(role: Role) -> list[Volume]:
    volumes = list(role.volumes)
    if role.ca_bundle:
        volumes.append(Volume(path=_CA_FOLDER, config_map=parse_ca_bundle(role)[0]))
    if role.model_cache:
        volumes.append(Volume(path=_CACHE_FOLDER, claim=role.model_cache, writable=True))
    return volumes


def parse_ca_bundle(role: Role) -> tuple[str, str]:
    name, _, key = str(role.ca_bundle).partition("/")
    return name, key or "ca.crt"


def build_variables(role: Role) -> dict[str, str]:
    trust = dict.fromkeys(_CA_VARIABLES, f"{_CA_FOLDER}/{parse_ca_bundle(role)[1]}") if role.ca_bundle else {}
    caches = {"HF_HOME": f"{_CACHE_FOLDER}/hub", mounts.MODEL_CACHE_VARIABLE: f"{_CACHE_FOLDER}/store"}
    return trust | (caches if role.model_cache else {})


def build_requests(role: Role) -> dict[str, str]:
    asked = {
        "cpu": role.cpus and f"{round(role.cpus * 1000)}m",
        "memory": role.memory,
        "ephemeral-storage": role.disk,
    }
    return {name: amount for name, amount in asked.items() if amount}


def apply_role(pod: dict[str, Any], role: Role) -> dict[str, Any]:
    """Changes a pod, or a template for one. Volumes, variables and requests are its first container's."""
    metadata, spec = pod["metadata"], pod["spec"]
    container = spec["containers"][0]
    plain = {
        "nodeSelector": role.node_selector,
        "priorityClassName": role.priority_class,
        "schedulerName": role.scheduler,
        "serviceAccountName": role.service_account,
        "runtimeClassName": role.runtime_class,
    }
    spec |= {key: value for key, value in plain.items() if value}
    metadata["labels"] = role.labels | metadata["labels"]
    metadata |= (
        {"annotations": role.annotations | metadata.get("annotations", {})} if role.annotations else {}
    )
    container["resources"]["requests"] |= build_requests(role)
    _extend(spec, "tolerations", list(map(_toleration, role.tolerations)))
    _extend(spec, "imagePullSecrets", [{"name": name} for name in role.pull_secrets])
    _extend(container, "env", [{"name": name, "value": text} for name, text in build_variables(role).items()])
    for at, volume in enumerate(list_volumes(role)):
        mount = {"name": f"role-{at}", "mountPath": volume.path, "readOnly": not volume.writable}
        _extend(spec, "volumes", [{"name": mount["name"], **_source(volume)}])
        _extend(container, "volumeMounts", [mount])
    if role.model_cache:  # a new volume is root's
        spec.setdefault("securityContext", {}).update(
            fsGroup=_IMAGE_USER, fsGroupChangePolicy="OnRootMismatch"
        )
    return pod


def _extend(holder: dict[str, Any], key: str, more: list[Any]) -> None:
    if more:
        holder[key] = [*holder.get(key, ()), *(one for one in more if one not in holder.get(key, ()))]


def _toleration(one: Toleration) -> dict[str, Any]:
    seconds = {} if one.seconds is None else {"tolerationSeconds": one.seconds}
    return one.model_dump(exclude={"seconds"}, exclude_none=True) | seconds


def _source(volume: Volume) -> dict[str, Any]:
    if volume.claim:
        return {"persistentVolumeClaim": {"claimName": volume.claim}}
    return (
        {"secret": {"secretName": volume.secret}}
        if volume.secret
        else {"configMap": {"name": volume.config_map}}
    )
