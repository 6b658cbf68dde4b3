"""This module declares the three pipelines, in terms that each orchestrator's module translates."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from lorimer.components.form import FORM, select_fields
from lorimer.runs.names import (
    FINAL_STAGES,
    FIRST_STAGE,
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
    "image": "The CPU stage image that `make images` pushed. The names of the others follow from it."
}


@dataclass(frozen=True)
class ParameterRef:
    """A ParameterRef stands for a parameter of the pipeline, or of the round, that a node is in."""

    name: str


@dataclass(frozen=True)
class StartOutputRef:
    """A StartOutputRef stands for an output of the first stage."""

    name: str


InputValue = ParameterRef | StartOutputRef | str | int


@dataclass(frozen=True)
class ForEach:
    """A ForEach runs a node once for each of `numbers`, which it passes as the input `input_name`."""

    input_name: str
    numbers: ParameterRef | StartOutputRef


@dataclass(frozen=True)
class Node:
    """A Node of a pipeline's graph is one stage or, if it has `children`, a round of stages."""

    name: str
    inputs: dict[str, InputValue]
    after: tuple[str, ...] = ()
    for_each: ForEach | None = None
    children: list["Node"] = field(default_factory=list)


def name_pipeline(goal: Goal) -> str:
    return f"lorimer-{goal}"


def declare_pipeline(goal: Goal) -> list[Node]:
    """Return the top-level nodes of the pipeline for a goal. Each runs after the one before it."""
    parameters: dict[str, InputValue] = {name: ParameterRef(name) for name in (*select_fields(goal), "image")}
    nodes = [Node(FIRST_STAGE, {"goal": goal, **parameters})]
    for node in _declare_later_nodes(goal):
        nodes.append(replace(node, after=(nodes[-1].name,)))
    return nodes


def _declare_later_nodes(goal: Goal) -> Iterator[Node]:
    inputs: dict[str, InputValue] = {"run": StartOutputRef("location"), "image": ParameterRef("image")}
    for name in SETUP_STAGES[goal]:
        yield Node(name, inputs)

    if goal == "train":
        yield Node(
            "round",
            inputs | {"worker_numbers": StartOutputRef("worker_numbers")},
            for_each=ForEach("round", StartOutputRef("round_numbers")),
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
    return [
        Node(name, inputs, after, for_each_worker if name == "rollout" else None)
        for name, after in ROUND_STAGES.items()
    ]
