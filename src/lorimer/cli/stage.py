"""`lorimer stage`: what each container runs."""

import json
import os
import shlex
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from lorimer.cli.listening import allow_many_files
from lorimer.cluster.stage_pod import get_stage_pod
from lorimer.config.loading import LoadedConfig, build_config, load_config, overrides_alone
from lorimer.core.errors import InputError
from lorimer.core.live_progress import LiveProgress
from lorimer.core.mounts import SETTINGS, STORE_VARIABLE, load_mounted_variables
from lorimer.core.progress import Progress
from lorimer.evaluation.summary import headline_metrics
from lorimer.pipeline.drivers.single_stage import run_stage
from lorimer.pipeline.recovery.failure import FailureTarget, report_failure
from lorimer.pipeline.recovery.retries import run_with_retries
from lorimer.pipeline.stages.publish import PRODUCTS
from lorimer.pipeline.stages.start import start
from lorimer.report.page import render_report
from lorimer.runs.names import FIRST_STAGE, ROUND_STAGES
from lorimer.runs.outputs import RUN_FILE, SKIPPED, Notice
from lorimer.runs.run import Run
from lorimer.store.documents import load_if_exists
from lorimer.store.locations import is_remote, make_absolute, open_store


def stage(arguments: Namespace) -> None:
    load_mounted_variables()
    allow_many_files()
    name, number, progress = arguments.name, arguments.round, LiveProgress()
    if name != FIRST_STAGE and (arguments.config or arguments.field or arguments.settings):
        raise InputError(f"{FIRST_STAGE}, and no other stage, takes --config, --field and --settings")
    if (name in ROUND_STAGES) != (number is not None):
        raise InputError(f"{name} {'needs' if name in ROUND_STAGES else 'takes no'} --round")
    if name != "rollout" and arguments.worker > 1:
        raise InputError("only rollout takes --worker")
    files = {output: Path(file) for output, _, file in (one.partition("=") for one in arguments.output)}
    if unknown := [output for output, file in files.items() if output not in _OUTPUTS or not file.name]:
        raise InputError(f"--output {unknown[0]}: write NAME=FILE, with one of {', '.join(_OUTPUTS)}")
    label = name if number is None else f"{name}, in round {number},"
    with report_failure(label, arguments.run, progress) as known:
        run = (_start if name == FIRST_STAGE else _go_on)(arguments, known, progress)
        outputs = {name: _OUTPUTS[name](run) if run else _SKIPPED.get(name, known.location) for name in files}
        for output, value in outputs.items():
            _write(files[output], value if isinstance(value, str) else json.dumps(value))
        if arguments.kubeflow_input:
            result = {
                "artifacts": {
                    "metrics": {"artifacts": [{"metadata": _metrics(run) if run else _SKIPPED["metrics"]}]}
                }
            }
            _write(Path(json.loads(arguments.kubeflow_input)["outputs"]["outputFile"]), json.dumps(result))


def _start(arguments: Namespace, known: FailureTarget, progress: Progress) -> Run | None:
    known.location = _location(arguments)
    known.config = (loaded := _config(arguments)).config

    def attempt() -> Run | None:
        store = open_store(known.location)
        known.store = None if store.exists(RUN_FILE) else store
        return start(loaded, store, arguments.goal, progress)

    return run_with_retries(attempt, FIRST_STAGE, arguments.retries, progress)


def _go_on(arguments: Namespace, known: FailureTarget, progress: Progress) -> Run | None:
    known.store = store = open_store(arguments.run)
    if notice := load_if_exists(store, SKIPPED, Notice):
        progress.say(f"this run is skipped: {notice.text}")
        return None
    known.config = (run := Run(store)).config
    run_stage(run, arguments.name, arguments.round, arguments.worker, arguments.retries, progress)
    return run


def _config(arguments: Namespace) -> LoadedConfig:
    try:
        settings = shlex.split(arguments.settings)
    except ValueError as error:
        raise InputError(f"settings: {error}") from error
    overrides = [one for one in arguments.field if one.partition("=")[2].strip()] + settings
    named = overrides_alone(overrides).get("harness", ())
    if arguments.goal != "train" and "train" in named and "held_out" not in named:
        overrides.append("harness.held_out=[]")
    if arguments.config:
        return load_config(arguments.config, overrides)
    return build_config(overrides_alone(overrides), "the run's form")


def _location(arguments: Namespace) -> str:
    location, site = str(arguments.run).strip(), get_stage_pod()
    if site and not location:
        if not (root := os.environ.get(STORE_VARIABLE)):
            raise InputError(
                f"set {STORE_VARIABLE}=s3://bucket/folder in the ConfigMap {SETTINGS}, or fill in `run`"
            )
        location = f"{root.rstrip('/')}/{site.pipeline_run_name}"
    if site and not is_remote(location):
        raise InputError(f"{location}: on a cluster, a run is like s3://bucket/folder")
    return location


def _metrics(run: Run) -> dict[str, float]:
    """Of the newest checkpoint, beside those of the base model."""
    scores = list(run.scores().values())
    if not scores:
        return {"tasks": len(run.pool(1)), "rewritten": sum(bool(task.parent) for task in run.pool(1))}
    base = headline_metrics(scores[0].episodes, run.seen_harnesses)["pass@1"]
    rates = headline_metrics(scores[-1].episodes, run.seen_harnesses) | {"base_pass@1": base}
    return {name: round(rate, 4) for name, rate in rates.items()} | {"dropped": len(scores[-1].lost)}


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8", errors="replace")


_OUTPUTS: dict[str, Callable[[Run], object]] = {
    "location": lambda run: run.location,
    "round_numbers": lambda run: list(range(1, run.graph.rounds + 1)),
    "worker_numbers": lambda run: list(range(1, run.config.cluster.workers + 1)),
    "report": render_report,
    "metrics": _metrics,
    "product": lambda run: make_absolute(run.store.locate(PRODUCTS[run.file.goal])),
}
# Neither engine can end a pipeline early and call that a success, so its stages start, and return at once.
_SKIPPED: dict[str, object] = {
    "round_numbers": [1],
    "worker_numbers": [1],
    "report": "<p>This run was skipped, because the last one of its series was still going.</p>",
    "metrics": {"skipped": 1},
    "product": "none",
}
