"""This module runs one stage the way a pipeline's container does, and writes the outputs that it asks for."""

import json
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lorimer.cluster.stage_pod import get_stage_pod
from lorimer.config.loading import LoadedConfig, build_config, load_config, parse_overrides
from lorimer.core.errors import InputError
from lorimer.core.mounts import SETTINGS, STORE_VARIABLE
from lorimer.core.progress import Progress
from lorimer.evaluation.rewards import PASS_RATE, choose_measure, estimate_mean_reward
from lorimer.evaluation.summary import headline_metrics, part_metrics, reward_metrics
from lorimer.pipeline.drivers.single_stage import run_stage
from lorimer.pipeline.recovery.failure import FailureTarget, report_failure
from lorimer.pipeline.recovery.retries import run_with_retries
from lorimer.pipeline.stages.publish import PRODUCTS
from lorimer.pipeline.stages.start import start
from lorimer.report.page import render_report
from lorimer.runs.names import FIRST_STAGE, Goal
from lorimer.runs.outputs import RUN_FILE, SKIPPED, Notice
from lorimer.runs.run import Run
from lorimer.store.documents import load_if_exists
from lorimer.store.locations import is_remote, make_absolute, open_store


@dataclass(frozen=True)
class StartForm:
    """A start form holds what the first stage builds the run's config from."""

    goal: Goal
    config_file: Path | None
    fields: Sequence[str]
    """The form's fields, each as `KEY=VALUE`. One with an empty value was left blank, and is ignored."""
    settings: str
    """Further `KEY=VALUE` settings, separated and quoted as in a shell."""


@dataclass(frozen=True)
class StageRequest:
    """A stage request says which stage of which run to execute, and where its outputs go."""

    name: str
    location: str
    round_number: int | None
    worker: int
    retries: int
    form: StartForm
    output_files: Mapping[str, Path]
    """The file to write each requested output to, by its name in `OUTPUTS`."""
    kubeflow_input: str | None
    """Kubeflow's description of the task, in JSON. It names the file that Kubeflow reads metrics from."""


def execute_stage(request: StageRequest, progress: Progress) -> None:
    """Run a stage and write its outputs. A failure is recorded in the run before it is raised."""
    label = request.name
    if request.round_number is not None:
        label = f"{request.name}, in round {request.round_number},"

    with report_failure(label, request.location, progress) as failure_target:
        if request.name == FIRST_STAGE:
            run = _start_run(request, failure_target, progress)
        else:
            run = _continue_run(request, failure_target, progress)
        _write_outputs(request, run, failure_target.location)


def _start_run(request: StageRequest, failure_target: FailureTarget, progress: Progress) -> Run | None:
    failure_target.location = _choose_location(request.location)
    loaded = _load_form(request.form)
    failure_target.config = loaded.config

    def attempt() -> Run | None:
        store = open_store(failure_target.location)
        failure_target.store = (
            None if store.exists(RUN_FILE) else store
        )  # A refusal must not mark an existing run.
        return start(loaded, store, request.form.goal, progress)

    return run_with_retries(attempt, FIRST_STAGE, request.retries, progress)


def _continue_run(request: StageRequest, failure_target: FailureTarget, progress: Progress) -> Run | None:
    store = open_store(request.location)
    failure_target.store = store
    skipped = load_if_exists(store, SKIPPED, Notice)
    if skipped:
        progress.say(f"this run is skipped: {skipped.text}")
        return None

    run = Run(store)
    failure_target.config = run.config
    run_stage(run, request.name, request.round_number, request.worker, request.retries, progress)
    return run


def _load_form(form: StartForm) -> LoadedConfig:
    try:
        settings = shlex.split(form.settings)
    except ValueError as error:
        raise InputError(f"settings: {error}") from error
    filled_fields = [field for field in form.fields if field.partition("=")[2].strip()]
    overrides = filled_fields + settings

    # A pipeline that does not train uses only the harnesses that its form names.
    harness_keys = parse_overrides(overrides).get("harness", ())
    if form.goal != "train" and "train" in harness_keys and "held_out" not in harness_keys:
        overrides.append("harness.held_out=[]")

    if form.config_file:
        return load_config(form.config_file, overrides)
    return build_config(parse_overrides(overrides), "the run's form")


def _choose_location(requested: str) -> str:
    """Return where the run is stored. On a cluster, the default is named after the pipeline's run."""
    location = requested.strip()
    pod = get_stage_pod()
    if not pod:
        return location

    if not location:
        root = os.environ.get(STORE_VARIABLE)
        if not root:
            raise InputError(
                f"set {STORE_VARIABLE}=s3://bucket/folder in the ConfigMap {SETTINGS}, or fill in `run`"
            )
        location = f"{root.rstrip('/')}/{pod.pipeline_run_name}"
    if not is_remote(location):
        raise InputError(f"{location}: on a cluster, a run is like s3://bucket/folder")
    return location


def _write_outputs(request: StageRequest, run: Run | None, location: str) -> None:
    """Write each output that the request names. `run` is None if its series skipped it."""

    def compute(name: str) -> object:
        return OUTPUTS[name](run) if run else _OUTPUTS_WHEN_SKIPPED.get(name, location)

    values = {name: compute(name) for name in request.output_files}
    for name, value in values.items():
        _write_file(request.output_files[name], value if isinstance(value, str) else json.dumps(value))

    if request.kubeflow_input:
        file = Path(json.loads(request.kubeflow_input)["outputs"]["outputFile"])
        artifacts = {"metrics": {"artifacts": [{"metadata": compute("metrics")}]}}
        _write_file(file, json.dumps({"artifacts": artifacts}))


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


def _write_file(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8", errors="replace")


OUTPUTS: dict[str, Callable[[Run], object]] = {
    "location": lambda run: run.location,
    "round_numbers": lambda run: list(range(1, run.graph.rounds + 1)),
    "worker_numbers": lambda run: list(range(1, run.config.cluster.workers + 1)),
    "report": render_report,
    "metrics": _compute_metrics,
    "product": lambda run: make_absolute(run.store.locate(PRODUCTS[run.file.goal])),
}
# Neither orchestrator can end a pipeline early as a success. So a skipped run's stages start all the same,
# and return these at once.
_OUTPUTS_WHEN_SKIPPED: dict[str, object] = {
    "round_numbers": [1],
    "worker_numbers": [1],
    "report": "<p>This run was skipped, because the last one of its series was still going.</p>",
    "metrics": {"skipped": 1},
    "product": "none",
}
