"""This module declares the three pipelines, in terms that each orchestrator's module translates."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from lorimer.components.form import FORM, select_fields
from lorimer.components.stages import COMPONENTS, OutputKind
from lorimer.runs.names import (
    FINAL_STAGES,
    FIRST_STAGE,
    LAST_STAGE,
    ROUND_STAGES,
    ROUND_STAGES_BY_GOAL,
    SETUP_STAGES,
    Goal,
)

SUMMARIES: dict[Goal, str] = {
    "train": "Train a model by reinforcement learning to be a good agent in any harness.",
    "evaluate": "Score a model on tasks, under any harnesses.",
    "synthesize": "Rewrite tasks to sit at the edge of what a model can do.",
}
DESCRIPTIONS = {name: form_field.description for name, form_field in FORM.items()} | {
    "image": "The CPU stage image that `make images` pushed, like registry.example.com/team/lorimer:TAG."
}


@dataclass(frozen=True)
class ParameterRef:
    """A ParameterRef stands for a parameter of the pipeline, or of the round, that a node is in."""

    name: str


@dataclass(frozen=True)
class OutputRef:
    """An OutputRef stands for an output of an earlier stage of the same pipeline, or of the same round."""

    stage: str
    name: str

    @property
    def kind(self) -> OutputKind:
        return COMPONENTS[self.stage].outputs[self.name]


InputValue = ParameterRef | OutputRef | str | int


@dataclass(frozen=True)
class ForEach:
    """A ForEach runs a node once for each of `numbers`, which it passes as the input `input_name`."""

    input_name: str
    numbers: ParameterRef | OutputRef


@dataclass(frozen=True)
class Node:
    """A Node of a pipeline's graph is one stage or, if it has `children`, a round of stages.

    `inputs` are parameters, and `lineage` are artifacts.
    """

    name: str
    inputs: dict[str, InputValue]
    after: tuple[str, ...] = ()
    for_each: ForEach | None = None
    children: list["Node"] = field(default_factory=list)
    lineage: dict[str, OutputRef] = field(default_factory=dict)


_RESULTS = {"metrics": OutputRef(LAST_STAGE, "metrics"), "location": OutputRef(LAST_STAGE, "product")}
# By goal, what a pipeline gives to whatever follows it.
PIPELINE_OUTPUTS: dict[Goal, dict[str, OutputRef]] = {
    "train": _RESULTS
    | {"model": OutputRef(LAST_STAGE, "model"), "promoted": OutputRef(LAST_STAGE, "promoted")},
    "evaluate": _RESULTS,
    "synthesize": _RESULTS | {"tasks": OutputRef("synthesis", "tasks")},
}


def name_pipeline(goal: Goal) -> str:
    return f"lorimer-{goal}"


def declare_pipeline(goal: Goal) -> list[Node]:
    """Return the top-level nodes of the pipeline for a goal. Each runs after the one before it."""
    parameters: dict[str, InputValue] = {name: ParameterRef(name) for name in (*select_fields(goal), "image")}
    nodes = [Node(FIRST_STAGE, {"goal": goal, **parameters})]
    for node in _declare_later_nodes(goal):
        nodes.append(replace(node, after=(nodes[-1].name,)))
    return _link_artifacts(nodes)


def _declare_later_nodes(goal: Goal) -> Iterator[Node]:
    inputs: dict[str, InputValue] = {
        "run": OutputRef(FIRST_STAGE, "location"),
        "image": ParameterRef("image"),
    }
    for name in SETUP_STAGES[goal]:
        yield Node(name, inputs)

    if goal == "train":
        yield Node(
            "round",
            inputs | {"worker_numbers": OutputRef(FIRST_STAGE, "worker_numbers")},
            for_each=ForEach("round", OutputRef(FIRST_STAGE, "round_numbers")),
            children=_declare_round(),
        )
    else:
        for name in ROUND_STAGES_BY_GOAL[goal]:
            yield Node(name, inputs | {"round": 1})

    for name in FINAL_STAGES[goal]:
        yield Node(name, inputs)


def _declare_round() -> list[Node]:
    inputs: dict[str, InputValue] = {name: ParameterRef(name) for name in ("run", "round", "image")}
    for_each_worker = ForEach("worker", ParameterRef("worker_numbers"))
    nodes = [
        Node(name, inputs, after, for_each_worker if name == "rollout" else None)
        for name, after in ROUND_STAGES.items()
    ]
    return _link_artifacts(nodes)


def _link_artifacts(nodes: list[Node]) -> list[Node]:
    """Give each stage its input artifacts, from the last of these nodes that made one of that name."""
    made: dict[str, OutputRef] = {}
    linked = []
    for node in nodes:
        if node.children:
            linked.append(node)
            continue
        component = COMPONENTS[node.name]
        linked.append(replace(node, lineage={name: made[name] for name in component.lineage}))
        made |= {name: OutputRef(node.name, name) for name in component.outputs}
    return linked
