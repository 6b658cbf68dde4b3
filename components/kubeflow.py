"""This module turns a stage into a task of a Kubeflow pipeline, which may be Lorimer's or your own."""

import inspect
from functools import cache
from typing import Any, NamedTuple

from kfp import dsl, kubernetes

from lorimer.cluster.images import DEFAULT_IMAGE
from lorimer.cluster.roles import build_requests, build_variables, list_volumes
from lorimer.cluster.settings import ClusterConfig, Role
from lorimer.cluster.stage_pod import POD_FIELDS, make_labels
from lorimer.components.stages import COMPONENTS, RETRIES, Component
from lorimer.core import mounts

_OUTPUT_TYPES = {
    "text": dsl.OutputPath(str),
    "numbers": dsl.OutputPath(list[int]),
    "html": dsl.Output[dsl.HTML],
    "metrics": dsl.Output[dsl.Metrics],
}


class Parameter(NamedTuple):
    """A Parameter is an input or output of a component or a pipeline. Without a default, it is required."""

    annotation: Any
    default: Any = None
    description: str = ""


def stage_task(
    name: str, image: Any = DEFAULT_IMAGE, cluster: ClusterConfig | None = None, **inputs: Any
) -> Any:
    """Add one stage to the Kubeflow pipeline that is being defined, and return its task.

    docs/reference/pipelines.md lists each stage's inputs and outputs.
    """
    component = COMPONENTS[name]
    cluster = cluster or ClusterConfig()
    role = cluster.role("stage")

    # The backend fills in a container's arguments before it applies defaults, so they are passed here.
    defaults = {key: spec.default for key, spec in component.inputs.items() if spec.default is not None}
    task = _build_container_component(name)(**defaults | inputs)
    task.set_container_image(image)
    requests = {"cpu": component.cpus, "memory": component.memory} | build_requests(role)
    task.set_cpu_request(requests["cpu"])
    task.set_memory_request(requests["memory"])

    # The store decides what is done. Kubeflow's cache would skip a stage whose parameters look the same.
    task.set_caching_options(False)
    # This is for a lost pod. The maximum duration counts from the first attempt, and becomes the deadline of
    # the last one, so it must be longer than any stage.
    task.set_retry(RETRIES, backoff_duration="10s", backoff_max_duration="720h")

    kubernetes.use_secret_as_volume(task, mounts.SECRET, mounts.SECRET_MOUNT, optional=True)
    kubernetes.use_config_map_as_volume(task, mounts.SETTINGS, mounts.SETTINGS_MOUNT, optional=True)
    for secret in cluster.secrets:
        kubernetes.use_secret_as_volume(task, secret, mounts.locate_secret(secret), optional=True)
    for variable, path in POD_FIELDS.items():
        kubernetes.use_field_path_as_env(task, variable, path)
    for key, value in make_labels("stage").items():
        kubernetes.add_pod_label(task, key, value)

    _apply_role(task, role)
    return task


def declare_interface(function: Any, name: str, summary: str, parameters: dict[str, Parameter]) -> Any:
    """Give a function the name, signature and docstring from which kfp reads an interface, and return it."""
    required_first = sorted(parameters.items(), key=lambda item: item[1].default is not None)
    signature = [
        inspect.Parameter(
            key,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            annotation=parameter.annotation,
            default=inspect.Parameter.empty if parameter.default is None else parameter.default,
        )
        for key, parameter in required_first
    ]
    descriptions = [
        f"    {key}: {parameter.description}\n"
        for key, parameter in parameters.items()
        if parameter.description
    ]

    function.__name__ = name.replace("-", "_")
    function.__signature__ = inspect.Signature(signature)
    function.__doc__ = f"{summary}\n\nArgs:\n{''.join(descriptions)}"
    return function


def _apply_role(task: Any, role: Role) -> None:
    """Do what `cluster.roles.apply_role` does, as far as Kubeflow allows."""
    for toleration in role.tolerations:
        kubernetes.add_toleration(
            task, toleration.key, toleration.operator, toleration.value, toleration.effect, toleration.seconds
        )
    for key, value in role.node_selector.items():
        kubernetes.add_node_selector(task, key, value)
    for key, value in role.labels.items():
        kubernetes.add_pod_label(task, key, value)
    for key, value in role.annotations.items():
        kubernetes.add_pod_annotation(task, key, value)
    if role.pull_secrets:
        kubernetes.set_image_pull_secrets(task, role.pull_secrets)
    for variable, value in build_variables(role).items():
        task.set_env_variable(variable, value)

    for volume in list_volumes(role):
        if volume.claim:
            kubernetes.mount_pvc(task, volume.claim, volume.path)
        elif volume.secret:
            kubernetes.use_secret_as_volume(task, volume.secret, volume.path)
        else:
            kubernetes.use_config_map_as_volume(task, volume.config_map, volume.path)


@cache
def _build_container_component(name: str) -> Any:
    component = COMPONENTS[name]

    def container(*values: Any) -> Any:
        placeholders = inspect.signature(container).bind(*values).arguments
        return _build_container_spec(component, placeholders)

    inputs = {
        key: Parameter(spec.kind, spec.default, spec.description) for key, spec in component.inputs.items()
    }
    outputs = {key: Parameter(_OUTPUT_TYPES[kind]) for key, kind in component.outputs.items()}
    return dsl.container_component(
        declare_interface(container, name, component.description, inputs | outputs)
    )


def _build_container_spec(component: Component, placeholders: dict[str, Any]) -> Any:
    def locate_output(name: str) -> Any:
        is_artifact = component.outputs[name] in ("html", "metrics")
        return placeholders[name].path if is_artifact else placeholders[name]

    arguments = component.build_arguments(lambda name: placeholders[name], locate_output)
    if "metrics" in component.outputs:
        # The UI shows a Metrics artifact's metadata. Only this placeholder names the file to write that to.
        arguments.append(f"--kubeflow-input={dsl.PIPELINE_TASK_EXECUTOR_INPUT_PLACEHOLDER}")
    return dsl.ContainerSpec(DEFAULT_IMAGE, ["lorimer"], arguments)
