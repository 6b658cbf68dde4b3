"""This module compiles the pipelines for Kubeflow Pipelines 2.5 and later."""

import inspect
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kfp import compiler, dsl

from lorimer.cluster.settings import ClusterConfig
from lorimer.components.kubeflow import Parameter, declare_interface, stage_task
from lorimer.deploy.pipelines.declaration import (
    DESCRIPTIONS,
    SUMMARIES,
    InputValue,
    Node,
    ParameterRef,
    StartOutputRef,
    declare_pipeline,
    name_pipeline,
)
from lorimer.runs.names import FIRST_STAGE, Goal

# A round's other inputs are strings.
_ROUND_INPUT_TYPES = {"round": int, "worker_numbers": list[int]}


def compile_kfp(goal: Goal, defaults: Mapping[str, str | int], cluster: ClusterConfig) -> str:
    """Return the YAML of the pipeline for a goal, whose parameters have these defaults."""
    parameters = {name: Parameter(type(value), value, DESCRIPTIONS[name]) for name, value in defaults.items()}
    # For each setting, kfp reads the source of every frame on the stack. A new thread has few frames.
    with ThreadPoolExecutor(1) as thread:
        pipeline = thread.submit(
            _build_pipeline, name_pipeline(goal), SUMMARIES[goal], parameters, declare_pipeline(goal), cluster
        ).result()

    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        file = Path(scratch, "pipeline.yaml")
        compiler.Compiler().compile(pipeline, str(file))
        return file.read_text()


def _build_pipeline(
    name: str, summary: str, parameters: dict[str, Parameter], nodes: list[Node], cluster: ClusterConfig
) -> Any:
    # A round is a pipeline of its own. It is built first, because kfp builds one pipeline at a time.
    rounds = {node.name: _build_round(node, cluster) for node in nodes if node.children}

    def body(*values: Any) -> None:
        arguments = inspect.signature(body).bind(*values).arguments
        tasks: dict[str, Any] = {}

        def resolve(value: InputValue) -> Any:
            if isinstance(value, StartOutputRef):
                return tasks[FIRST_STAGE].outputs[value.name]
            if isinstance(value, ParameterRef):
                return arguments[value.name]
            return value

        for node in nodes:
            inputs = {key: resolve(value) for key, value in node.inputs.items()}
            with ExitStack() as stack:
                if node.for_each:
                    # kfp has no recursion, so rounds are a loop that runs one iteration at a time. The
                    # limit counts iterations, so the stages within a round still overlap.
                    parallelism = 1 if node.children else None
                    loop = dsl.ParallelFor(resolve(node.for_each.numbers), parallelism=parallelism)
                    inputs[node.for_each.input_name] = stack.enter_context(loop)

                if node.children:
                    task = rounds[node.name](**inputs)
                else:
                    task = stage_task(node.name, cluster=cluster, **inputs)
                task.set_caching_options(False)
                task.after(*(tasks[earlier] for earlier in node.after))
                tasks[node.name] = task

    return dsl.pipeline(declare_interface(body, name, summary, parameters), name=name)


def _build_round(node: Node, cluster: ClusterConfig) -> Any:
    parameters = {name: Parameter(_ROUND_INPUT_TYPES.get(name, str)) for name in [*node.inputs, "round"]}
    return _build_pipeline(node.name, "One round.", parameters, node.children, cluster)
