"""The stages as Argo templates. Each reads only its inputs, so any workflow can call it by templateRef."""

from hera.workflows import models

from lorimer.cluster import mounts
from lorimer.cluster.images import DEFAULT_IMAGE
from lorimer.cluster.site import GPU, POD_FIELDS, labels_of
from lorimer.components.stages import Component


def stage_template(component: Component) -> models.Template:
    inputs = [
        {
            "name": name,
            "description": one.description,
            "default": None if one.default is None else str(one.default),
        }
        for name, one in component.inputs.items()
    ]
    trains = "gpus" in component.inputs
    pages = [name for name, kind in component.outputs.items() if kind == "html"]
    paths = {name: f"/tmp/outputs/{name}{'.html' if name in pages else ''}" for name in component.outputs}
    template = {
        "name": component.name,
        "metadata": {"labels": labels_of("stage"), "annotations": {"description": component.description}},
        "inputs": {"parameters": [*inputs, {"name": "image", "default": DEFAULT_IMAGE}]},
        "container": {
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
            "volumeMounts": [*mounts.VOLUME_MOUNTS, *[mounts.SHARED_MEMORY_MOUNT] * trains],
        },
        "volumes": [*mounts.VOLUMES, *[mounts.SHARED_MEMORY] * trains],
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
    if component.retries:
        # For a pod that is lost. A stage that exits with 1 or 2 has done its own retrying.
        template["retryStrategy"] = {
            "limit": str(component.retries),
            "retryPolicy": "Always",
            "expression": "asInt(lastRetry.exitCode) not in [1, 2]",
        }
    if trains:
        limits = f'{{"{GPU}": "{_value("gpus")}"}}'
        template["podSpecPatch"] = (
            f'{{"containers": [{{"name": "main", "resources": {{"limits": {limits} }} }}]}}'
        )
        template["tolerations"] = [{"key": GPU, "operator": "Exists"}]
    return models.Template.model_validate(template)


def _value(name: str) -> str:
    return f"{{{{inputs.parameters.{name}}}}}"
