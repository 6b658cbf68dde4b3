"""This module runs one arm with one seed, and reads what it scored and how many tokens it used."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Self

import tomlkit

from lorimer.api.references import resolve_tasks
from lorimer.config.loading import LoadedConfig
from lorimer.config.whole import Config
from lorimer.core.errors import LorimerError
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.intervals import mean_by_task
from lorimer.evaluation.scored_checkpoint import ScoredCheckpoint, StoredEvaluation
from lorimer.harness.names import normalize_harness_name
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.documents import load, load_if_exists
from lorimer.store.folder import FolderStore
from lorimer.tasks.files.contents import hash_task

# Each task has its pass rate.
Scores = dict[str, float]


@dataclass(frozen=True)
class Trial:
    """A Trial is the result of one arm with one seed."""

    curve: list[tuple[int, float]]
    """Each checkpoint has the tokens that were spent to reach it, and its pass rate."""
    finals: dict[str, Scores]
    """The last model has scores in each evaluation."""
    mixed: float
    """This share of the training groups had rewards that differ. The other groups give no gradient."""
    overhead: float
    """This share of the tokens went to probes and to the writer."""


@dataclass(frozen=True)
class EvaluationTasks:
    """EvaluationTasks replace a run's held-out tasks. Their digests tell when they have been edited."""

    path: Path
    digests: list[tuple[str, str]]

    @classmethod
    def read(cls, path: Path) -> Self:
        folders = resolve_tasks(str(path), Config(model="none")).folders
        return cls(path, sorted((name, hash_task(folder)) for name, folder in folders.items()))


def name_run(loaded: LoadedConfig) -> str:
    """Name a run after its settings, so that questions share a run only if their settings are the same."""
    digest = hashlib.sha256(loaded.config.model_dump_json(exclude_defaults=True).encode()).hexdigest()
    return f"seed-{loaded.config.seed}-{digest[:10]}"


def train(loaded: LoadedConfig, folder: Path, jobs: int) -> Run:
    """Finish the run in this folder, unless it has finished already."""
    if not (folder / outputs.SUMMARY).exists():
        config_file = folder.with_suffix(".toml")
        config_file.write_text(tomlkit.dumps(loaded.config.model_dump(exclude_defaults=True)))
        _run_lorimer(["run", config_file], folder, jobs)
    run = Run(FolderStore(str(folder)))
    _remove_spare_weights(run)
    return run


def measure_trial(
    run: Run, evaluation_harnesses: Sequence[str], tasks: EvaluationTasks | None, jobs: int
) -> Trial:
    """Read a finished run's learning curve, and score its last model."""
    harnesses = run.harnesses.held_out or run.harnesses.train
    scored_checkpoints = run.load_scored_checkpoints()

    curve = []
    total_tokens = 0
    overhead_tokens = 0
    for round_number in range(run.graph.rounds + 1):
        if round_number > 0:
            round_overhead = _count_overhead_tokens(run, round_number)
            overhead_tokens += round_overhead
            total_tokens += round_overhead + _count_tokens(run.load_round_scores(round_number))
        checkpoint = run.graph.checkpoint_after(round_number)
        scores = _pass_rates(scored_checkpoints[checkpoint.name], harnesses)
        curve.append((total_tokens, fmean(scores.values())))

    if evaluation_harnesses:
        unseen = [
            name for name in evaluation_harnesses if normalize_harness_name(name) not in run.harnesses.train
        ]
        finals = {name: _evaluate(run, [name], tasks, jobs) for name in unseen}
    elif tasks:
        finals = {tasks.path.resolve().name: _evaluate(run, harnesses, tasks, jobs)}
    else:
        finals = {"held-out tasks": scores}
    return Trial(curve, finals, _share_of_mixed_groups(run), overhead_tokens / total_tokens)


def _remove_spare_weights(run: Run) -> None:
    """Keep only the warm start and the published model, or a question would take about 100 GB."""
    run.store.remove("mlflow-artifacts")
    for round_number in range(1, run.graph.rounds + 1):
        for name in (outputs.MODEL, "state"):
            run.store.remove(run.graph.unit("train", round_number) / name)


def _share_of_mixed_groups(run: Run) -> float:
    is_mixed = []
    for round_number in range(1, run.graph.rounds + 1):
        for batch in run.load_round_scores(round_number):
            is_mixed += [len({episode.reward for episode in group}) > 1 for group in batch.groups]
    return fmean(is_mixed)


def _count_overhead_tokens(run: Run, round_number: int) -> int:
    """Count the tokens of a round's probes and writer. Evaluation and the warm start are not counted."""
    probing_units = [run.graph.unit("synthesis", round_number)]
    if round_number == 1:
        probing_units.append(run.graph.probes)
    probes = [load_if_exists(run.store, unit / outputs.SCORES, BatchScores) for unit in probing_units]
    writer = run.load_synthesis(round_number).spending
    return _count_tokens(batch for batch in probes if batch) + writer.input_tokens + writer.output_tokens


def _count_tokens(batches: Iterable[BatchScores]) -> int:
    return sum(
        episode.input_tokens + episode.output_tokens for batch in batches for episode in batch.episodes
    )


def _evaluate(run: Run, harnesses: Sequence[str], tasks: EvaluationTasks | None, jobs: int) -> Scores:
    """Score the run's last model with `lorimer eval`, unless that has been done."""
    task_digests = tasks.digests if tasks else None
    digest = hashlib.sha256(f"{' '.join(harnesses)} {task_digests}".encode()).hexdigest()[:10]
    store = FolderStore(f"{run.location}-exam-{digest}")
    if not store.exists(outputs.EVALUATION):
        shutil.rmtree(store.locate(), ignore_errors=True)
        source = tasks.path if tasks else run.location
        arguments = ["eval", "--model", run.location, "--tasks", source, "--harness", *harnesses]
        _run_lorimer([*arguments, f"--set=seed={run.config.seed}"], Path(store.locate()), jobs)
    evaluation = load(store, outputs.EVALUATION, StoredEvaluation)
    return _pass_rates(evaluation, [normalize_harness_name(name) for name in harnesses])


def _pass_rates(scored: ScoredCheckpoint, harnesses: Sequence[str]) -> Scores:
    episodes = scored.scores.for_harnesses(harnesses).episodes
    return mean_by_task((episode.task, episode.passed) for episode in episodes)


def _run_lorimer(arguments: Sequence[object], out: Path, jobs: int) -> None:
    """Run a command in a process of its own, so that it inherits no other run's memory."""
    environment = dict(os.environ)
    if jobs > 1:
        cores = len(os.sched_getaffinity(0))
        environment["OMP_NUM_THREADS"] = str(max(cores // jobs, 1))
    command = [sys.executable, "-m", "lorimer", *map(str, arguments), f"--out={out}"]
    with Path(f"{out}.log").open("a") as log:
        exit_code = subprocess.call(command, stdout=log, stderr=log, env=environment)
    if exit_code:
        raise LorimerError(f"`lorimer {arguments[0]}` ended with {exit_code}, and {log.name} says why")
