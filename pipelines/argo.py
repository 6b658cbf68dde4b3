"""This module compiles the pipelines for Argo Workflows 3.6 and later."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import yaml
from hera.workflows import models

from lorimer.cluster.settings import ClusterConfig
from lorimer.components.argo import ARTIFACT_SUFFIXES, build_stage_template
from lorimer.components.stages import COMPONENTS
from lorimer.deploy.pipelines.declaration import (
    DESCRIPTIONS,
    PIPELINE_OUTPUTS,
    SUMMARIES,
    ForEach,
    InputValue,
    Node,
    OutputRef,
    ParameterRef,
    declare_pipeline,
    name_pipeline,
)
from lorimer.runs.names import Goal

_API_VERSION = "argoproj.io/v1alpha1"
_KEEP_WORKFLOW_SECONDS = 30 * 24 * 3600


class _Scope(NamedTuple):
    """A _Scope holds the words with which a template refers to its parameters, and to what it has run."""

    parameters: Literal["workflow", "inputs"]
    siblings: Literal["steps", "tasks"]


def build_workflow(goal: Goal, values: Mapping[str, str | int], cluster: ClusterConfig) -> models.Workflow:
    """Return a Workflow, which runs once with these parameter values."""
    name = {"generateName": f"{name_pipeline(goal)}-"}
    manifest = _build_manifest("Workflow", goal, name, _build_spec(goal, values, cluster))
    return models.Workflow.model_validate(manifest)


def build_workflow_template(
    goal: Goal, values: Mapping[str, str | int], cluster: ClusterConfig
) -> models.WorkflowTemplate:
    """Return a WorkflowTemplate, which has these values as its defaults."""
    name = {"name": name_pipeline(goal)}
    manifest = _build_manifest("WorkflowTemplate", goal, name, _build_spec(goal, values, cluster))
    return models.WorkflowTemplate.model_validate(manifest)


def build_cron_workflow(
    goal: Goal, values: Mapping[str, str | int], cluster: ClusterConfig, name: str, cron: str
) -> models.CronWorkflow:
    """Return a CronWorkflow, which starts a run on a schedule unless the last one is still going."""
    spec = {
        "schedules": [cron],
        "timezone": "UTC",
        "concurrencyPolicy": "Forbid",
        "startingDeadlineSeconds": 3600,  # or a controller that restarts at that minute would skip a week
        "workflowSpec": _build_spec(goal, values, cluster),
    }
    return models.CronWorkflow.model_validate(_build_manifest("CronWorkflow", goal, {"name": name}, spec))


def to_yaml(manifest: models.Workflow | models.WorkflowTemplate | models.CronWorkflow) -> str:
    return yaml.safe_dump(manifest.model_dump(mode="json", by_alias=True, exclude_none=True), width=120)


def _build_manifest(kind: str, goal: Goal, name: dict[str, str], spec: dict[str, Any]) -> dict[str, Any]:
    metadata = {**name, "annotations": {"workflows.argoproj.io/description": SUMMARIES[goal]}}
    return {"apiVersion": _API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}


def _build_spec(goal: Goal, values: Mapping[str, str | int], cluster: ClusterConfig) -> dict[str, Any]:
    parameters = [
        {"name": name, "value": str(value), "description": DESCRIPTIONS[name]}
        for name, value in values.items()
    ]
    if "image" not in values:  # Without a value, it must be given when the workflow is submitted.
        parameters.append({"name": "image", "description": DESCRIPTIONS["image"]})

    nodes = declare_pipeline(goal)
    # A DAG here could wait forever, if the controller were interrupted while it ends the loop of rounds.
    main_scope = _Scope("workflow", "steps")
    templates: list[Any] = [{"name": "main", "steps": [[_build_call(node, main_scope)] for node in nodes]}]
    for node in nodes:
        if node.children:
            templates += [_build_round_loop(node), _build_round(node)]
        templates += [_build_stage(stage.name, goal, cluster) for stage in node.children or [node]]

    return {
        "entrypoint": "main",
        "serviceAccountName": "lorimer",
        "arguments": {"parameters": parameters},
        # The store keeps the run. The pods are kept for their logs, and for longer after a failure.
        "podGC": {"strategy": "OnWorkflowSuccess", "deleteDelayDuration": "24h"},
        # A controller's default for one of these would outrank our value for another.
        "ttlStrategy": dict.fromkeys(
            ("secondsAfterCompletion", "secondsAfterSuccess", "secondsAfterFailure"), _KEEP_WORKFLOW_SECONDS
        ),
        "templates": templates,
    }


def _build_stage(stage: str, goal: Goal, cluster: ClusterConfig) -> models.Template:
    """Return a stage's template. A global name puts one of its outputs in the Workflow's status."""
    global_names = {
        output.name: name for name, output in PIPELINE_OUTPUTS[goal].items() if output.stage == stage
    }
    return build_stage_template(COMPONENTS[stage], cluster, global_names)


def _build_round_loop(node: Node) -> dict[str, Any]:
    """Return the template that runs the rounds one at a time, and stops at the first that fails.

    It must be `steps`. A DAG would wait forever for the rounds that `failFast` did not start.
    """
    inputs: dict[str, InputValue] = {key: ParameterRef(key) for key in node.inputs}
    each_round = Node(node.name, inputs, for_each=ForEach("round", ParameterRef("numbers")))
    return {
        "name": _name_round_loop(node),
        "inputs": {"parameters": [{"name": name} for name in [*node.inputs, "numbers"]]},
        # Here the limit counts rounds. On the workflow it would count pods, and deadlock a round.
        "parallelism": 1,
        "failFast": True,
        "steps": [[_build_call(each_round, _Scope("inputs", "steps"))]],
    }


def _build_round(node: Node) -> dict[str, Any]:
    scope = _Scope("inputs", "tasks")
    tasks = [
        _build_call(stage, scope) | {"dependencies": list(stage.after) or None} for stage in node.children
    ]
    return {
        "name": node.name,
        "inputs": {"parameters": [{"name": name} for name in [*node.inputs, "round"]]},
        "dag": {"tasks": tasks},
    }


def _name_round_loop(node: Node) -> str:
    return f"{node.name}s"


def _build_call(node: Node, scope: _Scope) -> dict[str, Any]:
    """Return the step, or the task of a DAG, that runs a node."""
    call: dict[str, Any] = {"name": node.name, "template": node.name}
    parameters = {key: _format_value(value, scope) for key, value in node.inputs.items()}

    if node.for_each:
        numbers = _format_value(node.for_each.numbers, scope)
        if node.children:
            loop = _name_round_loop(node)
            call = {"name": loop, "template": loop}
            parameters["numbers"] = numbers
        else:
            call["withParam"] = numbers
            parameters[node.for_each.input_name] = "{{item}}"

    artifacts = [
        {"name": name, "from": _format_value(output, scope)} for name, output in node.lineage.items()
    ]
    call["arguments"] = {
        "parameters": [{"name": name, "value": value} for name, value in parameters.items()],
        "artifacts": artifacts or None,
    }
    return call


def _format_value(value: InputValue, scope: _Scope) -> str:
    """Return a constant as text, and a reference as Argo's placeholder."""
    if isinstance(value, OutputRef):
        group = "artifacts" if value.kind in ARTIFACT_SUFFIXES else "parameters"
        return "{{" + f"{scope.siblings}.{value.stage}.outputs.{group}.{value.name}" + "}}"
    if isinstance(value, ParameterRef):
        return "{{" + f"{scope.parameters}.parameters.{value.name}" + "}}"
    return str(value)
