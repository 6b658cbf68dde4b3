"""This module computes the outputs that a stage gives to its orchestrator, and writes them to files."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from lorimer.evaluation.rewards import PASS_RATE, choose_measure, estimate_mean_reward
from lorimer.evaluation.summary import headline_metrics, part_metrics, reward_metrics
from lorimer.pipeline.context.checkpoints import Checkpoints
from lorimer.pipeline.stages.publish import PRODUCTS
from lorimer.report.page import render_report
from lorimer.runs import outputs
from lorimer.runs.graph import Checkpoint
from lorimer.runs.run import Run
from lorimer.runs.series.state import find_series, get_run_name
from lorimer.store.locations import make_absolute

Metadata = dict[str, str | int]


def compute_outputs(
    names: Iterable[str], run: Run | None, round_number: int | None, location: str
) -> dict[str, object]:
    """Return the value of each of these outputs. `run` is None if its series skipped it."""
    if run is None:
        return {name: _OUTPUTS_WHEN_SKIPPED.get(name, location) for name in names}

    # Round 0 is all that comes before the rounds. After a limit has ended them, the last one stands.
    number = min(round_number or 0, run.graph.rounds)
    return {name: OUTPUTS[name](run, number) for name in names}


def write_outputs(
    values: Mapping[str, object], files: Mapping[str, Path], kubeflow_input: str | None
) -> None:
    """Write each output to its file. Kubeflow also gets each table as the metadata of its artifact."""
    for name, value in values.items():
        _write_file(files[name], value if isinstance(value, str) else json.dumps(value))

    if kubeflow_input:
        artifacts = {
            name: {"artifacts": [{"metadata": value}]}
            for name, value in values.items()
            if isinstance(value, dict)
        }
        file = Path(json.loads(kubeflow_input)["outputs"]["outputFile"])
        _write_file(file, json.dumps({"artifacts": artifacts}))


def _write_file(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8", errors="replace")


def _compute_metrics(run: Run) -> dict[str, float]:
    """Return the newest checkpoint's scores beside the base model's, or else counts of the tasks."""
    scores = list(run.load_held_out_scores().values())
    if not scores:
        pool = run.load_pool(1)
        return {"tasks": len(pool), "rewritten": sum(bool(task.parent) for task in pool)}

    base = scores[0].episodes
    newest = scores[-1].episodes
    metrics: dict[str, float] = {}
    if choose_measure([*base, *newest]) != PASS_RATE:
        metrics |= reward_metrics(newest, run.seen_harnesses)
        metrics["base_reward"] = estimate_mean_reward(base).value
    metrics |= {f"parts/{name}": mean for name, mean in part_metrics(newest).items()}
    metrics |= headline_metrics(newest, run.seen_harnesses)
    metrics["base_pass@1"] = headline_metrics(base, run.seen_harnesses)["pass@1"]
    return {name: round(value, 4) for name, value in metrics.items()} | {"dropped": len(scores[-1].lost)}


def _describe_tasks(run: Run, round_number: int) -> Metadata:
    """Describe the tasks that a round trains on, or the seed tasks for round 0."""
    if round_number:
        key = run.graph.unit("synthesis", round_number) / outputs.POOL
    else:
        key = run.graph.tasks / outputs.SPLIT
    pool = run.load_pool(round_number)
    return {
        "location": _locate(run, key),
        "run": run.location,
        "round": round_number,
        "training_tasks": len(pool),
        "rewritten_tasks": sum(bool(task.parent) for task in pool),
        "held_out_tasks": len(run.load_split().held_out),
    }


def _describe_checkpoint(run: Run, checkpoint: Checkpoint) -> Metadata:
    checkpoints = Checkpoints(run)
    return {
        "location": checkpoints.location(checkpoints.key(checkpoint)),
        "run": run.location,
        "checkpoint": checkpoint.name,
        "framework": "transformers",
    }


def _describe_published_model(run: Run) -> Metadata:
    """Describe RUN/model. A run that does not train has only the model that it was given."""
    metadata = _describe_checkpoint(run, run.graph.checkpoints[-1])
    if run.file.goal == "train":
        metadata["location"] = _locate(run, outputs.MODEL)
    return metadata


def _is_champion(run: Run) -> bool:
    series = find_series(run)
    return series is not None and series.load_state().champion == get_run_name(run.store)


def _locate(run: Run, key: str) -> str:
    return make_absolute(run.store.locate(key))


# Each takes the run, and the number of the stage's round.
OUTPUTS: dict[str, Callable[[Run, int], object]] = {
    "location": lambda run, _: run.location,
    "round_numbers": lambda run, _: list(range(1, run.graph.rounds + 1)),
    "worker_numbers": lambda run, _: list(range(1, run.config.cluster.workers + 1)),
    "base_model": lambda run, _: _describe_checkpoint(run, run.graph.checkpoints[0]),
    "tasks": _describe_tasks,
    "checkpoint": lambda run, number: _describe_checkpoint(run, run.graph.checkpoint_after(number)),
    "report": lambda run, _: render_report(run),
    "metrics": lambda run, _: _compute_metrics(run),
    "product": lambda run, _: _locate(run, PRODUCTS[run.file.goal]),
    "model": lambda run, _: _describe_published_model(run),
    "promoted": lambda run, _: _is_champion(run),
}
# Neither orchestrator can end a pipeline early as a success. So a skipped run's stages start all the same,
# and return these at once.
_OUTPUTS_WHEN_SKIPPED: dict[str, object] = {
    "round_numbers": [1],
    "worker_numbers": [1],
    "report": "<p>This run was skipped, because the last one of its series was still going.</p>",
    "product": "none",
    "promoted": False,
    **{name: {"skipped": 1} for name in ("base_model", "tasks", "checkpoint", "metrics", "model")},
}
