"""This module lists each stage's inputs, outputs and resources, for both orchestrators.

No data passes between stages: they get the run's location, and read the rest from the store. A dataset or a
model is an artifact that only says where in the store it lies, because an orchestrator copies the whole of
an artifact into each pod that takes it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from lorimer.components.form import FORM
from lorimer.metrics import address

OutputKind = Literal["text", "numbers", "flag", "html", "metrics", "dataset", "model"]
RETRIES = 2
POD_ANNOTATIONS = {
    **address.POD_ANNOTATIONS,
    # An autoscaler would otherwise evict a stage to empty its node, and Kubeflow may not start it again.
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}


@dataclass(frozen=True)
class Input:
    """An Input is one parameter of a stage. Without a default, it is required."""

    description: str
    kind: type[str] | type[int] = str
    default: str | int | None = None


@dataclass(frozen=True)
class Component:
    """A Component describes the container that runs one stage.

    `lineage` names the optional input artifacts. A stage does not read them: they tell the orchestrator's UI
    what its outputs came from.

    `cpus` and `memory` are requests without limits, so a stage may use whatever its node has free. A stage
    that runs episodes has a gateway, which can keep one core busy.
    """

    name: str
    description: str
    inputs: dict[str, Input]
    outputs: dict[str, OutputKind] = field(default_factory=dict)
    lineage: dict[str, OutputKind] = field(default_factory=dict)
    cpus: str = "1"
    memory: str = "2Gi"

    def build_arguments(
        self, format_input: Callable[[str], object], locate_output: Callable[[str], object]
    ) -> list[str]:
        """Return the arguments of `lorimer`, using an orchestrator's placeholders for inputs and outputs."""
        arguments = ["stage", self.name, f"--retries={RETRIES}"]
        for name in self.inputs:
            if name in FORM and FORM[name].key:
                arguments.append(f"--field={FORM[name].key}={format_input(name)}")
            else:
                arguments.append(f"--{name}={format_input(name)}")
        return arguments + [f"--output={name}={locate_output(name)}" for name in self.outputs]


_RUN_INPUTS = {"run": Input("Where the run is stored, as `start` gave it.")}
_ROUND_INPUTS = _RUN_INPUTS | {"round": Input("The round, from 1.", int)}
_RESULT_OUTPUTS: dict[str, OutputKind] = {"report": "html", "metrics": "metrics"}
_START_INPUTS = {
    "goal": Input("train, evaluate or synthesize.", default="train"),
    **{name: Input(spec.description, type(spec.default), spec.default) for name, spec in FORM.items()},
}
_START_OUTPUTS: dict[str, OutputKind] = {
    "location": "text",
    "round_numbers": "numbers",
    "worker_numbers": "numbers",
    "base_model": "model",
}
_TASKS: dict[str, OutputKind] = {"tasks": "dataset"}
_CHECKPOINT: dict[str, OutputKind] = {"checkpoint": "model"}

COMPONENTS = {
    component.name: component
    for component in (
        Component(
            "start",
            "Check the settings, the store, MLflow and the cluster, and open the run.",
            _START_INPUTS,
            _START_OUTPUTS,
            cpus="100m",
            memory="1Gi",
        ),
        Component(
            "prepare",
            "Put the tasks through the gate, hold some out, and score the base model.",
            _RUN_INPUTS,
            _TASKS,
            lineage={"base_model": "model"},
        ),
        Component(
            "warm-start",
            "Train on demonstrations, if the settings ask for any.",
            _RUN_INPUTS,
            _CHECKPOINT,
            lineage=_TASKS | {"base_model": "model"},
        ),
        Component(
            "probe",
            "Score the warm start, and measure each task's pass rate.",
            _RUN_INPUTS,
        ),
        Component(
            "curriculum",
            "Choose which tasks to rewrite. Fails at once unless the round before is complete.",
            _ROUND_INPUTS,
            cpus="100m",
            memory="1Gi",
        ),
        Component(
            "synthesis",
            "Rewrite tasks, put them through the gate, and probe them.",
            _ROUND_INPUTS,
            _TASKS,
        ),
        Component(
            "rollout",
            "Run a share of each batch, one pod per episode, alongside train. "
            "Worker 1 runs the model server.",
            _ROUND_INPUTS | {"worker": Input("Which worker, from 1.", int, 1)},
        ),
        Component(
            "train",
            "Start the trainer once there is a batch, and train on each batch, alongside rollout.",
            _ROUND_INPUTS,
            _CHECKPOINT,
            lineage=_TASKS,
            cpus="250m",
        ),
        Component(
            "evaluate",
            "Score the round's checkpoint on held-out tasks.",
            _ROUND_INPUTS,
            _RESULT_OUTPUTS,
            lineage=_CHECKPOINT,
        ),
        Component(
            "judge",
            "In a series, score the champion too, and decide what becomes of the new model.",
            _RUN_INPUTS,
        ),
        Component(
            "publish",
            "Write the model, the summary and the report, and register the model in MLflow.",
            _RUN_INPUTS,
            _RESULT_OUTPUTS | {"product": "text", "model": "model", "promoted": "flag"},
            lineage=_TASKS | {"base_model": "model"},
            cpus="100m",
            memory="1Gi",
        ),
    )
}
