"""The pipelines for Argo Workflows 3.6 and later."""

from collections.abc import Mapping
from typing import Any

import yaml
from hera.workflows import models

from lorimer.cluster.settings import ClusterConfig
from lorimer.components.argo import stage_template
from lorimer.components.stages import COMPONENTS
from lorimer.deploy.pipelines.declaration import (
    DESCRIPTIONS,
    SUMMARIES,
    Given,
    Planned,
    Task,
    Value,
    pipeline_name,
    tasks_of,
)
from lorimer.runs.names import FIRST_STAGE, Goal

_VERSION = "argoproj.io/v1alpha1"


def workflow(goal: Goal, values: Mapping[str, str | int], cluster: ClusterConfig) -> models.Workflow:
    metadata = _metadata(goal, generateName=f"{pipeline_name(goal)}-")
    return models.Workflow.model_validate(_object("Workflow", metadata, _spec(goal, values, cluster)))


def workflow_template(
    goal: Goal, values: Mapping[str, str | int], cluster: ClusterConfig
) -> models.WorkflowTemplate:
    metadata = _metadata(goal, name=pipeline_name(goal))
    return models.WorkflowTemplate.model_validate(
        _object("WorkflowTemplate", metadata, _spec(goal, values, cluster))
    )


def cron_workflow(
    goal: Goal, values: Mapping[str, str | int], cluster: ClusterConfig, name: str, cron: str
) -> models.CronWorkflow:
    spec = {
        "schedules": [cron],
        "timezone": "UTC",
        "concurrencyPolicy": "Forbid",
        "startingDeadlineSeconds": 3600,  # or a controller that restarts at that minute would skip a week
        "workflowSpec": _spec(goal, values, cluster),
    }
    return models.CronWorkflow.model_validate(_object("CronWorkflow", _metadata(goal, name=name), spec))


def to_yaml(made: models.Workflow | models.WorkflowTemplate | models.CronWorkflow) -> str:
    return yaml.safe_dump(made.model_dump(mode="json", by_alias=True, exclude_none=True), width=120)


def _object(kind: str, metadata: dict[str, Any], spec: dict[str, Any]) -> dict[str, Any]:
    return {"apiVersion": _VERSION, "kind": kind, "metadata": metadata, "spec": spec}


def _metadata(goal: Goal, **name: str) -> dict[str, Any]:
    return {**name, "annotations": {"workflows.argoproj.io/description": SUMMARIES[goal]}}


def _spec(goal: Goal, values: Mapping[str, str | int], cluster: ClusterConfig) -> dict[str, Any]:
    parameters = [
        {"name": name, "value": str(value), "description": DESCRIPTIONS[name]}
        for name, value in values.items()
    ]
    return {
        "entrypoint": "main",
        "serviceAccountName": "lorimer",
        "artifactRepositoryRef": {"configMap": "lorimer-artifacts", "key": "repository"},
        "arguments": {"parameters": parameters},
        "templates": _templates("main", tasks_of(goal), [], cluster),
    }


def _templates(name: str, tasks: list[Task], inputs: list[str], cluster: ClusterConfig) -> list[Any]:
    scope = "inputs" if inputs else "workflow"
    dag = {"tasks": [_dag_task(task, scope) for task in tasks]}
    templates: list[Any] = [{"name": name, "inputs": _parameters(dict.fromkeys(inputs)), "dag": dag}]
    for task in tasks:
        if task.tasks:
            # Here the limit counts rounds. On the workflow it would count pods, and deadlock a round.
            given = {key: Given(key) for key in task.inputs}
            loop = Task(task.name, {**given}, each=("round", Given("numbers")))
            templates.append(
                {
                    "name": f"{task.name}s",
                    "inputs": _parameters(dict.fromkeys([*task.inputs, "numbers"])),
                    "parallelism": 1,
                    "failFast": True,
                    "dag": {"tasks": [_dag_task(loop, "inputs")]},
                }
            )
            templates += _templates(task.name, task.tasks, [*task.inputs, "round"], cluster)
        else:
            templates.append(stage_template(COMPONENTS[task.name], cluster))
    return templates


def _dag_task(task: Task, scope: str) -> dict[str, Any]:
    values = {key: _placeholder(value, scope) for key, value in task.inputs.items()}
    made: dict[str, Any] = {
        "name": task.name,
        "template": task.name,
        "dependencies": list(task.after) or None,
    }
    if task.each and task.tasks:
        made["template"], values["numbers"] = f"{task.name}s", _placeholder(task.each[1], scope)
    elif task.each:
        made["withParam"], values[task.each[0]] = _placeholder(task.each[1], scope), "{{item}}"
    return made | {"arguments": _parameters(values)}


def _parameters(values: Mapping[str, str | None]) -> dict[str, Any] | None:
    return (
        {"parameters": [{"name": name, "value": value} for name, value in values.items()]} if values else None
    )


def _placeholder(value: Value, scope: str) -> str:
    if isinstance(value, Planned):
        return f"{{{{tasks.{FIRST_STAGE}.outputs.parameters.{value.name}}}}}"
    return f"{{{{{scope}.parameters.{value.name}}}}}" if isinstance(value, Given) else str(value)
