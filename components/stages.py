"""`run` is a folder that every stage's pod can reach. Nothing else passes between stages."""

from dataclasses import dataclass
from typing import Any

from kfp import dsl

# The pipeline replaces this with its `image` parameter.
DEFAULT_IMAGE = "lorimer:0.1.0"


@dataclass(frozen=True)
class Resources:
    cpus: str
    memory: str


_LIGHT, _WITH_MODEL = Resources("1", "2G"), Resources("2", "6G")
# Requests, sized for the quickstart's model.
RESOURCES = {
    "prepare": _WITH_MODEL,
    "curriculum": _LIGHT,
    "synthesis": _LIGHT,
    "rollout": _WITH_MODEL,
    "train": _WITH_MODEL,
    "evaluate": _WITH_MODEL,
    "publish": _LIGHT,
}


def _stage(name: str, run: str, *arguments: Any) -> Any:
    return dsl.ContainerSpec(DEFAULT_IMAGE, ["lorimer", "stage", name], ["--run", run, *arguments])


@dsl.container_component
def prepare(run: str, config: str, rounds: dsl.OutputPath(list[int])) -> dsl.ContainerSpec:  # type: ignore[valid-type]
    """Check the config and tasks, score the base model, warm-start it and measure first pass rates."""
    return _stage("prepare", run, "--config-text", config, "--rounds-file", rounds)


@dsl.container_component
def curriculum(run: str, round: int) -> dsl.ContainerSpec:
    """Choose which tasks to rewrite, and how. Fails at once unless the round before is complete."""
    return _stage("curriculum", run, "--round", round)


@dsl.container_component
def synthesis(run: str, round: int) -> dsl.ContainerSpec:
    """Rewrite tasks and put them through the gate."""
    return _stage("synthesis", run, "--round", round)


@dsl.container_component
def rollout(run: str, round: int) -> dsl.ContainerSpec:
    """Play a batch of episodes for each version of the weights. Runs beside train."""
    return _stage("rollout", run, "--round", round)


@dsl.container_component
def train(run: str, round: int) -> dsl.ContainerSpec:
    """Take an optimizer step for each batch. Runs beside rollout."""
    return _stage("train", run, "--round", round)


@dsl.container_component
def evaluate(run: str, round: int, report: dsl.Output[dsl.HTML]) -> dsl.ContainerSpec:
    """Score the round's checkpoint on held-out tasks."""
    return _stage("evaluate", run, "--round", round, "--report-file", report.path)


@dsl.container_component
def publish(run: str, report: dsl.Output[dsl.HTML]) -> dsl.ContainerSpec:
    """Write the model folder, the summary and the report, and register the model in MLflow."""
    return _stage("publish", run, "--report-file", report.path)
