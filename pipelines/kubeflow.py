"""The pipelines for Kubeflow Pipelines 2.5 and later."""

import inspect
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kfp import compiler, dsl

from lorimer.cluster.settings import ClusterConfig
from lorimer.components.kubeflow import described, stage_task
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

_ROUND_TYPES = {"round": int, "worker_numbers": list[int]}


def compile_kfp(goal: Goal, defaults: Mapping[str, str | int], cluster: ClusterConfig) -> str:
    parameters = {name: (type(value), value, DESCRIPTIONS[name]) for name, value in defaults.items()}
    parts = (pipeline_name(goal), SUMMARIES[goal], parameters, tasks_of(goal), cluster)
    # kfp reads the source of every frame on the stack for each setting, and a new thread has few frames.
    with ThreadPoolExecutor(1) as apart:
        pipeline = apart.submit(_pipeline, *parts).result()
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        file = Path(scratch, "pipeline.yaml")
        compiler.Compiler().compile(pipeline, str(file))
        return file.read_text()


def _pipeline(
    name: str,
    summary: str,
    parameters: dict[str, tuple[Any, Any, str]],
    tasks: list[Task],
    cluster: ClusterConfig,
) -> Any:
    # Made first, because kfp builds one pipeline at a time.
    rounds = {task.name: _round(task, cluster) for task in tasks if task.tasks}

    def body(*values: Any) -> None:
        given, made = inspect.signature(body).bind(*values).arguments, dict[str, Any]()

        def resolve(value: Value) -> Any:
            if isinstance(value, Planned):
                return made[FIRST_STAGE].outputs[value.name]
            return given[value.name] if isinstance(value, Given) else value

        for task in tasks:
            inputs = {key: resolve(value) for key, value in task.inputs.items()}
            with ExitStack() as loop:
                if task.each:
                    # There is no recursion. The limit is on iterations, so a round's stages still overlap.
                    items = dsl.ParallelFor(resolve(task.each[1]), parallelism=1 if task.tasks else None)
                    inputs[task.each[0]] = loop.enter_context(items)
                started = (
                    rounds[task.name](**inputs)
                    if task.tasks
                    else stage_task(task.name, cluster=cluster, **inputs)
                )
                made[task.name] = started.set_caching_options(False).after(*(made[one] for one in task.after))

    return dsl.pipeline(described(body, name, summary, parameters), name=name)


def _round(task: Task, cluster: ClusterConfig) -> Any:
    names = [*task.inputs, "round"]
    return _pipeline(
        task.name,
        "One round.",
        {name: (_ROUND_TYPES.get(name, str), None, "") for name in names},
        task.tasks,
        cluster,
    )
