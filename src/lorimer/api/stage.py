"""This module runs one stage the way a pipeline's container does, and writes the outputs that it asks for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lorimer.api.stage_outputs import compute_outputs, write_outputs
from lorimer.cluster.stage_pod import get_stage_pod
from lorimer.components.form import FORM, read_form
from lorimer.config.loading import LoadedConfig, build_config, load_config, parse_overrides
from lorimer.core.errors import InputError
from lorimer.core.mounts import SETTINGS, STORE_VARIABLE
from lorimer.core.progress import Progress
from lorimer.metrics.endpoint import serve_metrics
from lorimer.pipeline.drivers.single_stage import run_stage
from lorimer.pipeline.recovery.failure import FailureTarget, report_failure
from lorimer.pipeline.recovery.retries import run_with_retries
from lorimer.pipeline.stages.start import start
from lorimer.runs.names import FIRST_STAGE, Goal
from lorimer.runs.outputs import RUN_FILE, SKIPPED, Notice
from lorimer.runs.run import Run
from lorimer.store.documents import load_if_exists
from lorimer.store.locations import is_remote, open_store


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
    """The file to write each requested output to, by its name in `stage_outputs.OUTPUTS`."""
    kubeflow_input: str | None
    """Kubeflow's description of the task, in JSON. It names the file for the artifacts' metadata."""


def execute_stage(request: StageRequest, progress: Progress) -> None:
    """Run a stage and write its outputs. A failure is recorded in the run before it is raised."""
    serve_metrics()
    label = request.name
    if request.round_number is not None:
        label = f"{request.name}, in round {request.round_number},"

    with report_failure(label, request.location, progress) as failure_target:
        if request.name == FIRST_STAGE:
            run = _start_run(request, failure_target, progress)
        else:
            run = _continue_run(request, failure_target, progress)
        values = compute_outputs(request.output_files, run, request.round_number, failure_target.location)
        write_outputs(values, request.output_files, request.kubeflow_input)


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
    overrides = read_form(form.fields, form.settings)

    # A pipeline that does not train uses only the harnesses that its form names.
    harness_keys = parse_overrides(overrides).get("harness", ())
    if form.goal != "train" and "train" in harness_keys and "held_out" not in harness_keys:
        overrides.append("harness.held_out=[]")

    if form.config_file:
        return load_config(form.config_file, overrides)
    return build_config(parse_overrides(overrides), "the run's form")


def _choose_location(requested: str) -> str:
    """Return where the run is stored. On a cluster, the default is named after the pipeline's run."""
    pod = get_stage_pod()
    if not pod:
        return requested.strip()

    location = FORM["run"].read(requested).strip()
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
