"""This module turns a stage into an Argo template.

A template reads only its own inputs, so any workflow can call it with a templateRef.
"""

import json
from collections.abc import Mapping
from typing import Any

from hera.workflows import models

from lorimer.cluster.images import DEFAULT_IMAGE
from lorimer.cluster.roles import apply_role_keys
from lorimer.cluster.settings import ClusterConfig
from lorimer.cluster.stage_pod import POD_FIELDS, make_labels
from lorimer.components.stages import POD_ANNOTATIONS, Component
from lorimer.core import mounts

# Outputs of these kinds are artifacts. Argo's UI chooses how to show a file by its suffix.
ARTIFACT_SUFFIXES = {"html": ".html", "dataset": ".json", "model": ".json"}
# A template has no fields for these, so they go in its patch for the real pod.
_PATCHED_FIELDS: tuple[str, ...] = ("runtimeClassName", "imagePullSecrets")
_MAX_LOST_PODS = 10
# Argo retries only a pod that was lost. A stage that exits with 1 or 2 has already done its own retrying.
_RETRY_STRATEGY = {
    "limit": str(_MAX_LOST_PODS),
    "retryPolicy": "Always",
    "expression": "asInt(lastRetry.exitCode) not in [1, 2]",
}


def build_stage_template(
    component: Component, cluster: ClusterConfig, global_names: Mapping[str, str]
) -> models.Template:
    """Return the template that runs one stage. `global_names` are the workflow's names for its outputs."""
    container = _build_container(component)
    pod_spec: dict[str, Any] = {"containers": [container], "volumes": list(mounts.VOLUMES)}
    mounts.mount_secrets(cluster.secrets, pod_spec)

    # A role applies to a pod, so build one, and then move its fields into the template.
    annotations = {"description": component.description, **POD_ANNOTATIONS}
    metadata = {"labels": make_labels("stage"), "annotations": annotations}
    role = cluster.role("stage")
    apply_role_keys({"metadata": metadata, "spec": pod_spec}, role)
    del pod_spec["containers"]
    patch = {key: pod_spec.pop(key) for key in _PATCHED_FIELDS if key in pod_spec} | role.patch

    template = {
        "name": component.name,
        "metadata": metadata,
        "inputs": _build_inputs(component),
        "outputs": _build_outputs(component, global_names),
        "container": container,
        "podSpecPatch": json.dumps(patch) if patch else None,
        "retryStrategy": _RETRY_STRATEGY,
        **pod_spec,
    }
    return models.Template.model_validate(template)


def _build_container(component: Component) -> dict[str, Any]:
    return {
        "image": _format_input("image"),
        "command": ["lorimer"],
        "args": component.build_arguments(_format_input, lambda name: _locate_output(component, name)),
        "env": [
            {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
            for name, path in POD_FIELDS.items()
        ],
        "resources": {"requests": {"cpu": component.cpus, "memory": component.memory}},
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumeMounts": list(mounts.VOLUME_MOUNTS),
    }


def _build_inputs(component: Component) -> dict[str, Any]:
    parameters = []
    for name, declared in component.inputs.items():
        default = None if declared.default is None else str(declared.default)
        parameters.append({"name": name, "description": declared.description, "default": default})
    parameters.append({"name": "image", "default": DEFAULT_IMAGE})
    artifacts = [
        {"name": name, "path": f"/tmp/inputs/{name}", "optional": True} for name in component.lineage
    ]
    return {"parameters": parameters, "artifacts": artifacts or None}


def _build_outputs(component: Component, global_names: Mapping[str, str]) -> dict[str, Any] | None:
    if not component.outputs:
        return None

    parameters: list[dict[str, Any]] = []
    artifacts: list[dict[str, Any]] = []
    for name, kind in component.outputs.items():
        path = _locate_output(component, name)
        names = {"name": name, "globalName": global_names.get(name)}
        if kind in ARTIFACT_SUFFIXES:
            # Argo's UI can show a file only if it is not archived.
            artifacts.append({**names, "path": path, "archive": {"none": {}}})
        else:
            parameters.append({**names, "valueFrom": {"path": path}})
    return {"parameters": parameters or None, "artifacts": artifacts or None}


def _locate_output(component: Component, name: str) -> str:
    suffix = ARTIFACT_SUFFIXES.get(component.outputs[name], "")
    return f"/tmp/outputs/{name}{suffix}"


def _format_input(name: str) -> str:
    """Return the placeholder that Argo replaces with an input's value."""
    return "{{inputs.parameters." + name + "}}"
