"""This module starts a run on this machine, and reads or refreshes what a run has stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.api.argument_names import PYTHON_NAMES, ArgumentNames
from lorimer.config.loading import load_config
from lorimer.core.errors import InputError
from lorimer.core.open_files import raise_open_file_limit
from lorimer.core.progress import Progress
from lorimer.pipeline.loop.limits import count_gpu_hours
from lorimer.report.page import render_report, write_evaluation_report, write_report
from lorimer.runs import outputs
from lorimer.runs.names import Goal
from lorimer.runs.run import Run
from lorimer.store.documents import load_if_exists
from lorimer.store.locations import open_store

if TYPE_CHECKING:
    from lorimer.sandbox.protocol import Sandboxes
    from lorimer.synthesis.writers.base import Writer


@dataclass(frozen=True)
class SkippedRun:
    """A run is skipped if the previous run of its series is still going."""

    series: str | None


@dataclass(frozen=True)
class RunStatus:
    """A run's status says how far it has come, and why it stopped early, if it did."""

    run: Run
    done: list[str]
    """The keys of the finished stages, in order."""
    pending: list[str]
    steps: int
    """The number of optimizer steps taken so far."""
    planned_steps: int
    cutoff: str | None
    failure: str | None

    @property
    def gpu_hours(self) -> float:
        return count_gpu_hours(self.run)


def start_run(
    config_file: Path,
    out: str,
    overrides: Sequence[str],
    progress: Progress,
    *,
    goal: Goal = "train",
    names: ArgumentNames = PYTHON_NAMES,
    sandboxes: "Callable[[], Sandboxes] | None" = None,
    writer: "Writer | None" = None,
) -> Run | SkippedRun:
    """Run the whole pipeline on this machine, or resume it if `out` already holds this run."""
    # These import every stage, which reading a run's status does not need.
    from lorimer.pipeline.context.run_context import CustomParts
    from lorimer.pipeline.drivers.whole_run import run_locally

    raise_open_file_limit()
    loaded = load_config(config_file, overrides, names.settings)
    if writer and loaded.config.writer.is_model:
        raise InputError("the config names a writing model, so it cannot be given a writer too")
    run = run_locally(loaded, out, goal, progress, CustomParts(sandboxes, writer))
    return run or SkippedRun(loaded.config.series)


def read_status(location: str) -> RunStatus | outputs.Notice:
    """Return a run's status, or the notice that says why its series skipped it."""
    store = open_store(location)
    skipped = load_if_exists(store, outputs.SKIPPED, outputs.Notice)
    if skipped:
        return skipped

    run = Run(store)
    failure = load_if_exists(store, outputs.FAILURE, outputs.Notice)
    done = [unit.key for unit in run.graph.units if run.ledger.is_done(unit)]
    rounds = run.graph.rounds if run.file.goal == "train" else 0
    return RunStatus(
        run=run,
        done=done,
        pending=[unit.key for unit in run.graph.units if unit.key not in done],
        steps=sum(
            len(run.load_step_metrics(run.graph.unit("train", number))) for number in range(1, rounds + 1)
        ),
        planned_steps=run.config.rounds * run.config.train.steps if rounds else 0,
        cutoff=run.cutoff.text if run.cutoff else None,
        failure=failure.text if failure else None,
    )


def refresh_report(location: str, progress: Progress) -> str:
    """Write the report of a run or of an evaluation's folder again, and return where it is."""
    store = open_store(location)
    if store.exists(outputs.EVALUATION):
        write_evaluation_report(store, progress)
    else:
        run = Run(store)
        run.own_files.progress = progress
        write_report(run)
    return store.locate(outputs.REPORT)


def sync_with_mlflow(location: str, progress: Progress) -> Run:
    """Send MLflow whatever it does not yet have of a run."""
    from lorimer.runs.tracking.sync import sync_run  # Importing MLflow is slow.

    run = Run(open_store(location))
    if run.tracking_uri is None:
        raise InputError("this run names no MLflow server; set MLFLOW_TRACKING_URI")
    sync_run(run, progress, render_report)
    return run
