"""The stages as tasks of a Kubeflow pipeline: ours, or anyone's."""

import inspect
from functools import cache
from typing import Any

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


def stage_task(
    name: str, image: Any = DEFAULT_IMAGE, cluster: ClusterConfig | None = None, **inputs: Any
) -> Any:
    """Call it inside a pipeline. docs/reference/pipelines.md lists each stage's inputs and outputs."""
    component = COMPONENTS[name]
    # The backend fills in a container's arguments before it applies any default.
    defaults = {key: one.default for key, one in component.inputs.items() if one.default is not None}
    task = _container_component(name)(**defaults | inputs).set_container_image(image)
    cluster = cluster or ClusterConfig()
    requests = {"cpu": component.cpus, "memory": component.memory} | build_requests(cluster.role("stage"))
    task.set_cpu_request(requests["cpu"]).set_memory_request(requests["memory"])
    # The store decides what is done. Kubeflow's cache would skip a stage whose parameters look the same.
    task.set_caching_options(False)
    # For a lost pod. The longest duration counts from the first try, and becomes the last one's deadline.
    task.set_retry(RETRIES, backoff_duration="10s", backoff_max_duration="720h")
    kubernetes.use_secret_as_volume(task, mounts.SECRET, mounts.SECRET_MOUNT, optional=True)
    kubernetes.use_config_map_as_volume(task, mounts.SETTINGS, mounts.SETTINGS_MOUNT, optional=True)
    for variable, path in POD_FIELDS.items():
        kubernetes.use_field_path_as_env(task, variable, path)
    for label in make_labels("stage").items():
        kubernetes.add_pod_label(task, *label)
    for secret in cluster.secrets:
        kubernetes.use_secret_as_volume(task, secret, mounts.locate_secret(secret), optional=True)
    _dress(task, cluster.role("stage"))
    return task


def _dress(task: Any, role: Role) -> None:
    for one in role.tolerations:
        kubernetes.add_toleration(task, one.key, one.operator, one.value, one.effect, one.seconds)
    for add, table in (
        (kubernetes.add_node_selector, role.node_selector),
        (kubernetes.add_pod_label, role.labels),
        (kubernetes.add_pod_annotation, role.annotations),
    ):
        for pair in table.items():
            add(task, *pair)
    if role.pull_secrets:
        kubernetes.set_image_pull_secrets(task, role.pull_secrets)
    for variable in build_variables(role).items():
        task.set_env_variable(*variable)
    for volume in list_volumes(role):
        mount = (
            kubernetes.mount_pvc
            if volume.claim
            else kubernetes.use_secret_as_volume
            if volume.secret
            else kubernetes.use_config_map_as_volume
        )
        mount(task, volume.claim or volume.secret or volume.config_map, volume.path)


def described(function: Any, name: str, summary: str, parameters: dict[str, tuple[Any, Any, str]]) -> Any:
    """kfp reads a component's interface from a signature and a docstring. Each is (type, default, text)."""
    function.__name__ = name.replace("-", "_")
    function.__signature__ = inspect.Signature(
        [
            inspect.Parameter(
                key,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                annotation=kind,
                default=inspect.Parameter.empty if default is None else default,
            )
            for key, (kind, default, _) in sorted(parameters.items(), key=lambda one: one[1][1] is not None)
        ]
    )
    function.__doc__ = f"{summary}\n\nArgs:\n" + "".join(
        f"    {key}: {text}\n" for key, (_, _, text) in parameters.items() if text
    )
    return function


@cache
def _container_component(name: str) -> Any:
    component = COMPONENTS[name]

    def container(*values: Any) -> Any:
        return _container(component, inspect.signature(container).bind(*values).arguments)

    parameters = {key: (one.kind, one.default, one.description) for key, one in component.inputs.items()}
    parameters |= {key: (_OUTPUT_TYPES[kind], None, "") for key, kind in component.outputs.items()}
    return dsl.container_component(described(container, name, component.description, parameters))


def _container(component: Component, given: dict[str, Any]) -> Any:
    def file(name: str) -> Any:
        return given[name].path if component.outputs[name] in ("html", "metrics") else given[name]

    arguments = component.arguments(given.__getitem__, file)
    if "metrics" in component.outputs:
        # The UI shows a Metrics artifact's metadata, which goes to a file that only this names.
        arguments.append(f"--kubeflow-input={dsl.PIPELINE_TASK_EXECUTOR_INPUT_PLACEHOLDER}")
    return dsl.ContainerSpec(DEFAULT_IMAGE, ["lorimer"], arguments)
