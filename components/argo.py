"""The stages as Argo templates. Each reads only its inputs, so any workflow can call it by templateRef."""

import json

from hera.workflows import models

from lorimer.cluster.images import DEFAULT_IMAGE
from lorimer.cluster.roles import apply_role
from lorimer.cluster.settings import ClusterConfig
from lorimer.cluster.stage_pod import POD_FIELDS, make_labels
from lorimer.components.stages import Component
from lorimer.core import mounts

_LOST_PODS = 10


def stage_template(component: Component, cluster: ClusterConfig) -> models.Template:
    inputs = [
        {
            "name": name,
            "description": one.description,
            "default": None if one.default is None else str(one.default),
        }
        for name, one in component.inputs.items()
    ]
    pages = [name for name, kind in component.outputs.items() if kind == "html"]
    paths = {name: f"/tmp/outputs/{name}{'.html' if name in pages else ''}" for name in component.outputs}
    secrets = {f"secret-{at}": name for at, name in enumerate(cluster.secrets)}
    container = {
        "image": _value("image"),
        "command": ["lorimer"],
        "args": component.arguments(_value, paths.__getitem__),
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
        "volumeMounts": [
            *mounts.VOLUME_MOUNTS,
            *(
                {"name": own, "mountPath": mounts.locate_secret(name), "readOnly": True}
                for own, name in secrets.items()
            ),
        ],
    }
    volumes = [
        *mounts.VOLUMES,
        *({"name": own, "secret": {"secretName": name, "optional": True}} for own, name in secrets.items()),
    ]
    metadata = {"labels": make_labels("stage"), "annotations": {"description": component.description}}
    spec = apply_role(
        {"metadata": metadata, "spec": {"containers": [container], "volumes": volumes}}, cluster.role("stage")
    )["spec"]
    del spec["containers"]
    # A template has no fields for these.
    patch = {key: spec.pop(key) for key in ("runtimeClassName", "imagePullSecrets") if key in spec}
    template = {
        "name": component.name,
        "metadata": metadata,
        "inputs": {"parameters": [*inputs, {"name": "image", "default": DEFAULT_IMAGE}]},
        "container": container,
        "podSpecPatch": json.dumps(patch) if patch else None,
        **spec,
    }
    if paths:
        template["outputs"] = {
            "parameters": [
                {"name": name, "valueFrom": {"path": paths[name]}} for name in paths if name not in pages
            ],
            # The UI shows a page that is not archived.
            "artifacts": [{"name": name, "path": paths[name], "archive": {"none": {}}} for name in pages]
            or None,
        }
    # For a pod that is lost. A stage that exits with 1 or 2 has done its own retrying.
    template["retryStrategy"] = {
        "limit": str(_LOST_PODS),
        "retryPolicy": "Always",
        "expression": "asInt(lastRetry.exitCode) not in [1, 2]",
    }
    return models.Template.model_validate(template)


def _value(name: str) -> str:
    return f"{{{{inputs.parameters.{name}}}}}"
