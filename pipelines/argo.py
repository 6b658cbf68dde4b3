"""This module compiles the pipelines for Argo Workflows 3.6 and later."""

from collections.abc import Mapping
from typing import Any

import yaml
from hera.workflows import models

from lorimer.cluster.settings import ClusterConfig
from lorimer.components.argo import build_stage_template
from lorimer.components.stages import COMPONENTS
from lorimer.deploy.pipelines.declaration import (
    DESCRIPTIONS,
    SUMMARIES,
    ForEach,
    InputValue,
    Node,
    ParameterRef,
    StartOutputRef,
    declare_pipeline,
    name_pipeline,
)
from lorimer.runs.names import FIRST_STAGE, Goal

_API_VERSION = "argoproj.io/v1alpha1"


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
    return {
        "entrypoint": "main",
        "serviceAccountName": "lorimer",
        "artifactRepositoryRef": {"configMap": "lorimer-artifacts", "key": "repository"},
        "arguments": {"parameters": parameters},
        "templates": _build_templates("main", declare_pipeline(goal), [], cluster),
    }


def _build_templates(name: str, nodes: list[Node], inputs: list[str], cluster: ClusterConfig) -> list[Any]:
    """Return the DAG template for these nodes, followed by all the templates that it calls."""
    # The top-level DAG has no inputs, and reads the workflow's parameters instead.
    scope = "inputs" if inputs else "workflow"
    dag = {"tasks": [_build_dag_task(node, scope) for node in nodes]}
    templates: list[Any] = [{"name": name, "inputs": _build_parameters(dict.fromkeys(inputs)), "dag": dag}]

    for node in nodes:
        if node.children:
            templates.append(_build_round_loop(node))
            templates += _build_templates(node.name, node.children, [*node.inputs, "round"], cluster)
        else:
            templates.append(build_stage_template(COMPONENTS[node.name], cluster))
    return templates


def _build_round_loop(node: Node) -> dict[str, Any]:
    """Return the template that runs the rounds one at a time."""
    inputs: dict[str, InputValue] = {key: ParameterRef(key) for key in node.inputs}
    each_round = Node(node.name, inputs, for_each=ForEach("round", ParameterRef("numbers")))
    return {
        "name": _name_round_loop(node),
        "inputs": _build_parameters(dict.fromkeys([*node.inputs, "numbers"])),
        # Here the limit counts rounds. On the workflow it would count pods, and deadlock a round.
        "parallelism": 1,
        "failFast": True,
        "dag": {"tasks": [_build_dag_task(each_round, "inputs")]},
    }


def _name_round_loop(node: Node) -> str:
    return f"{node.name}s"


def _build_dag_task(node: Node, scope: str) -> dict[str, Any]:
    task: dict[str, Any] = {
        "name": node.name,
        "template": node.name,
        "dependencies": list(node.after) or None,
    }
    arguments = {key: _format_value(value, scope) for key, value in node.inputs.items()}

    if node.for_each:
        numbers = _format_value(node.for_each.numbers, scope)
        if node.children:
            task["template"] = _name_round_loop(node)
            arguments["numbers"] = numbers
        else:
            task["withParam"] = numbers
            arguments[node.for_each.input_name] = "{{item}}"

    task["arguments"] = _build_parameters(arguments)
    return task


def _build_parameters(values: Mapping[str, str | None]) -> dict[str, Any] | None:
    if not values:
        return None
    return {"parameters": [{"name": name, "value": value} for name, value in values.items()]}


def _format_value(value: InputValue, scope: str) -> str:
    """Return a constant as text, and a reference as Argo's placeholder."""
    if isinstance(value, StartOutputRef):
        return "{{" + f"tasks.{FIRST_STAGE}.outputs.parameters.{value.name}" + "}}"
    if isinstance(value, ParameterRef):
        return "{{" + f"{scope}.parameters.{value.name}" + "}}"
    return str(value)
