"""What each stage takes, gives and needs, for both engines. Only a run's location passes between stages."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from lorimer.components.form import FORM

OutputKind = Literal["text", "numbers", "html", "metrics"]
RETRIES = 2


@dataclass(frozen=True)
class Input:
    description: str
    kind: type[str] | type[int] = str
    default: str | int | None = None


@dataclass(frozen=True)
class Component:
    """CPUs and memory are requests, with no limits: a stage may use what its node has free."""

    name: str
    description: str
    inputs: dict[str, Input]
    outputs: dict[str, OutputKind] = field(default_factory=dict)
    cpus: str = "250m"
    memory: str = "2Gi"

    def arguments(self, value: Callable[[str], object], file: Callable[[str], object]) -> list[str]:
        """`value` and `file` give an engine's placeholders for an input and an output."""
        words = ["stage", self.name, f"--retries={RETRIES}"]
        for name in self.inputs:
            if name in FORM and FORM[name].key:
                words.append(f"--field={FORM[name].key}={value(name)}")
            else:
                words.append(f"--{name}={value(name)}")
        return words + [f"--output={name}={file(name)}" for name, kind in self.outputs.items()]


_RUN = {"run": Input("Where the run is stored, as `start` gave it.")}
_ROUND = _RUN | {"round": Input("The round, from 1.", int)}
_RESULTS: dict[str, OutputKind] = {"report": "html", "metrics": "metrics"}
_STARTING = {
    "goal": Input("train, evaluate or synthesize.", default="train"),
    **{name: Input(one.description, type(one.default), one.default) for name, one in FORM.items()},
}
_PLAN: dict[str, OutputKind] = {
    "location": "text",
    "round_numbers": "numbers",
    "worker_numbers": "numbers",
}

COMPONENTS = {
    component.name: component
    for component in (
        Component(
            "start",
            "Check the settings, the store, MLflow and the cluster, and open the run.",
            _STARTING,
            _PLAN,
            cpus="100m",
            memory="1Gi",
        ),
        Component(
            "prepare",
            "Put the tasks through the gate, hold some out, and score the base model.",
            _RUN,
        ),
        Component(
            "warm-start",
            "Learn from demonstrations, if the settings ask for any.",
            _RUN,
        ),
        Component(
            "probe",
            "Score the warm start, and measure each task's pass rate.",
            _RUN,
        ),
        Component(
            "curriculum",
            "Choose which tasks to rewrite. Fails at once unless the round before is complete.",
            _ROUND,
            cpus="100m",
            memory="1Gi",
        ),
        Component(
            "synthesis",
            "Rewrite tasks, put them through the gate, and probe them.",
            _ROUND,
        ),
        Component(
            "rollout",
            "Play a share of each batch, one pod an episode, beside train. Worker 1 keeps the model server.",
            _ROUND | {"worker": Input("Which worker, from 1.", int, 1)},
        ),
        Component(
            "train",
            "Beside rollout: start the trainer once there is a batch, and have it learn from each.",
            _ROUND,
        ),
        Component(
            "evaluate",
            "Score the round's checkpoint on held-out tasks.",
            _ROUND,
            _RESULTS,
        ),
        Component(
            "judge",
            "In a series, score the champion too, and decide what becomes of the new model.",
            _RUN,
        ),
        Component(
            "publish",
            "Write the model, the summary and the report, and register the model in MLflow.",
            _RUN,
            _RESULTS | {"product": "text"},
            cpus="100m",
            memory="1Gi",
        ),
    )
}
