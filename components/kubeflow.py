"""This module turns a stage into a task of a Kubeflow pipeline, which may be Lorimer's or your own."""

import inspect
from functools import cache
from typing import Any, NamedTuple, Optional

from kfp import dsl, kubernetes

from lorimer.cluster.images import DEFAULT_IMAGE
from lorimer.cluster.roles import build_requests, build_variables, list_volumes
from lorimer.cluster.settings import ClusterConfig, Role
from lorimer.cluster.stage_pod import POD_FIELDS, make_labels
from lorimer.components.stages import COMPONENTS, POD_ANNOTATIONS, RETRIES, Component, OutputKind
from lorimer.core import mounts
from lorimer.runs.names import FIRST_STAGE

_PARAMETER_TYPES: dict[OutputKind, Any] = {"text": str, "numbers": list[int], "flag": bool}
_ARTIFACT_TYPES: dict[OutputKind, Any] = {
    "html": dsl.HTML,
    "metrics": dsl.Metrics,
    "dataset": dsl.Dataset,
    "model": dsl.Model,
}
OUTPUT_TYPES = _PARAMETER_TYPES | _ARTIFACT_TYPES
REQUIRED = inspect.Parameter.empty


class Parameter(NamedTuple):
    """A Parameter is an input or output of a component or a pipeline."""

    annotation: Any
    default: Any = REQUIRED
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
    # Retries are for lost pods. The first stage has none, or Kubeflow before 2.17 would retry a bad setting.
    if name != FIRST_STAGE:
        # The maximum duration counts from the first attempt, and becomes the deadline of the last one, so it
        # must be longer than any stage. A backend up to 2.17 refuses a pipeline that names a `policy`.
        task.set_retry(RETRIES, backoff_duration="10s", backoff_max_duration="720h")

    kubernetes.use_secret_as_volume(task, mounts.SECRET, mounts.SECRET_MOUNT, optional=True)
    kubernetes.use_config_map_as_volume(task, mounts.SETTINGS, mounts.SETTINGS_MOUNT, optional=True)
    for secret in cluster.secrets:
        kubernetes.use_secret_as_volume(task, secret, mounts.locate_secret(secret), optional=True)
    for variable, path in POD_FIELDS.items():
        kubernetes.use_field_path_as_env(task, variable, path)
    for key, value in make_labels("stage").items():
        kubernetes.add_pod_label(task, key, value)
    for key, value in POD_ANNOTATIONS.items():
        kubernetes.add_pod_annotation(task, key, value)

    _apply_role(task, role)
    return task


def declare_inputs(component: Component) -> dict[str, Parameter]:
    """Return a stage's input parameters."""
    return {
        name: Parameter(spec.kind, REQUIRED if spec.default is None else spec.default, spec.description)
        for name, spec in component.inputs.items()
    }


def declare_interface(
    function: Any,
    name: str,
    summary: str,
    parameters: dict[str, Parameter],
    returns: Any = inspect.Signature.empty,
) -> Any:
    """Give a function the name, signature and docstring from which kfp reads an interface, and return it."""
    required_first = sorted(parameters.items(), key=lambda item: item[1].default is not REQUIRED)
    signature = [
        inspect.Parameter(
            key,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            annotation=parameter.annotation,
            default=parameter.default,
        )
        for key, parameter in required_first
    ]
    descriptions = [
        f"    {key}: {parameter.description}\n"
        for key, parameter in parameters.items()
        if parameter.description
    ]

    function.__name__ = name.replace("-", "_")
    function.__signature__ = inspect.Signature(signature, return_annotation=returns)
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

    parameters = declare_inputs(component)
    for key, kind in component.lineage.items():
        parameters[key] = Parameter(Optional[dsl.Input[_ARTIFACT_TYPES[kind]]], None)  # noqa: UP045
    for key, kind in component.outputs.items():
        is_artifact = kind in _ARTIFACT_TYPES
        parameters[key] = Parameter(
            dsl.Output[_ARTIFACT_TYPES[kind]] if is_artifact else dsl.OutputPath(_PARAMETER_TYPES[kind])
        )
    return dsl.container_component(declare_interface(container, name, component.description, parameters))


def _build_container_spec(component: Component, placeholders: dict[str, Any]) -> Any:
    artifacts = [name for name, kind in component.outputs.items() if kind in _ARTIFACT_TYPES]

    def locate_output(name: str) -> Any:
        return placeholders[name].path if name in artifacts else placeholders[name]

    arguments = component.build_arguments(lambda name: placeholders[name], locate_output)
    if artifacts:
        # The UI shows an artifact's metadata. Only this placeholder names the file to write that to.
        arguments.append(f"--kubeflow-input={dsl.PIPELINE_TASK_EXECUTOR_INPUT_PLACEHOLDER}")
    return dsl.ContainerSpec(DEFAULT_IMAGE, ["lorimer"], arguments)
