"""This module compiles the pipelines for Kubeflow Pipelines 2.5 and later."""

import inspect
import tempfile
from collections import namedtuple
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from kfp import compiler, dsl

from lorimer.cluster.settings import ClusterConfig
from lorimer.components.kubeflow import (
    OUTPUT_TYPES,
    REQUIRED,
    Parameter,
    declare_inputs,
    declare_interface,
    stage_task,
)
from lorimer.components.stages import COMPONENTS
from lorimer.deploy.pipelines.declaration import (
    DESCRIPTIONS,
    PIPELINE_OUTPUTS,
    SUMMARIES,
    InputValue,
    Node,
    OutputRef,
    ParameterRef,
    declare_pipeline,
    name_pipeline,
)
from lorimer.runs.names import Goal

_IMAGE = Parameter(str, REQUIRED, DESCRIPTIONS["image"])
# A round's other inputs are strings.
_ROUND_INPUT_TYPES = {"round": int, "worker_numbers": list[int]}


def compile_kfp(goal: Goal, defaults: Mapping[str, str | int], cluster: ClusterConfig) -> str:
    """Return the YAML of the pipeline for a goal. Its `image` is required unless that has a default too."""
    parameters = {"image": _IMAGE}
    parameters |= {
        name: Parameter(type(value), value, DESCRIPTIONS[name]) for name, value in defaults.items()
    }
    nodes = declare_pipeline(goal)
    return _compile(
        partial(
            _build_pipeline,
            name_pipeline(goal),
            SUMMARIES[goal],
            parameters,
            nodes,
            PIPELINE_OUTPUTS[goal],
            cluster,
        )
    )


def compile_component(stage: str) -> str:
    """Return the YAML of one stage, for `kfp.components.load_component_from_file`.

    It is a pipeline of one task, because a plain component cannot mount Secrets or turn off the cache. It
    takes no artifacts, because the backend refuses a pipeline that is not given one, even if it is optional.
    """
    component = COMPONENTS[stage]
    parameters = declare_inputs(component) | {"image": _IMAGE}
    node = Node(stage, {name: ParameterRef(name) for name in parameters})
    outputs = {name: OutputRef(stage, name) for name in component.outputs}
    return _compile(
        partial(
            _build_pipeline,
            f"lorimer-{stage}-stage",
            component.description,
            parameters,
            [node],
            outputs,
            ClusterConfig(),
        )
    )


def _compile(build: Callable[[], Any]) -> str:
    # For each setting, kfp reads the source of every frame on the stack. A new thread has few frames.
    with ThreadPoolExecutor(1) as thread:
        pipeline = thread.submit(build).result()

    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        file = Path(scratch, "pipeline.yaml")
        compiler.Compiler().compile(pipeline, str(file))
        return file.read_text()


def _build_pipeline(
    name: str,
    summary: str,
    parameters: dict[str, Parameter],
    nodes: list[Node],
    outputs: dict[str, OutputRef],
    cluster: ClusterConfig,
) -> Any:
    # A round is a pipeline of its own. It is built first, because kfp builds one pipeline at a time.
    rounds = {node.name: _build_round(node, cluster) for node in nodes if node.children}

    # kfp reads a pipeline's outputs from the annotations of the named tuple that it returns.
    results: Any = namedtuple("Outputs", outputs)  # type: ignore[misc]
    results.__annotations__ = {key: OUTPUT_TYPES[output.kind] for key, output in outputs.items()}

    def body(*values: Any) -> Any:
        arguments = inspect.signature(body).bind(*values).arguments
        tasks: dict[str, Any] = {}

        def resolve(value: InputValue) -> Any:
            if isinstance(value, OutputRef):
                return tasks[value.stage].outputs[value.name]
            if isinstance(value, ParameterRef):
                return arguments[value.name]
            return value

        for node in nodes:
            inputs = {key: resolve(value) for key, value in {**node.inputs, **node.lineage}.items()}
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
        return results(*map(resolve, outputs.values())) if outputs else None

    returns = results if outputs else None
    return dsl.pipeline(declare_interface(body, name, summary, parameters, returns), name=name)


def _build_round(node: Node, cluster: ClusterConfig) -> Any:
    parameters = {name: Parameter(_ROUND_INPUT_TYPES.get(name, str)) for name in [*node.inputs, "round"]}
    return _build_pipeline(node.name, "One round.", parameters, node.children, {}, cluster)
