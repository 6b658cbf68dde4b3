"""Running one arm with one seed, and reading what it scored for how many tokens."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Self

import tomlkit

from lorimer.api.references import resolve_tasks
from lorimer.config.loading import LoadedConfig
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

Scores = dict[str, float]  # pass rates, by task


@dataclass(frozen=True)
class Trial:
    """`curve` has a pass rate at each number of tokens. `finals` are the last model's, by exam.

    `mixed` is the share of its training groups whose rewards differ, which are all that teach.
    `overhead` is the share of its tokens that went to probes and the writer.
    """

    curve: list[tuple[int, float]]
    finals: dict[str, Scores]
    mixed: float
    overhead: float


@dataclass(frozen=True)
class ExamTasks:
    """With their digests, so that scores on some tasks never stand for those on others in the same place."""

    path: Path
    digests: list[tuple[str, str]]

    @classmethod
    def at(cls, path: Path) -> Self:
        return cls(
            path, sorted((name, hash_task(folder)) for name, folder in resolve_tasks(str(path)).items())
        )


def name_of_run(loaded: LoadedConfig) -> str:
    """Named by its settings, so that questions share a run and other settings never meet it."""
    digest = hashlib.sha256(loaded.config.model_dump_json(exclude_defaults=True).encode()).hexdigest()
    return f"seed-{loaded.config.seed}-{digest[:10]}"


def train(loaded: LoadedConfig, folder: Path, jobs: int) -> Run:
    if not (folder / outputs.SUMMARY).exists():
        (config := folder.with_suffix(".toml")).write_text(_as_toml(loaded))
        _lorimer(["run", config], folder, jobs)
    run = Run(FolderStore(str(folder)))
    _drop_spare_weights(run)
    return run


def _drop_spare_weights(run: Run) -> None:
    """All but the warm start and the published model, or a question would take about 100 GB."""
    run.store.remove("mlflow-artifacts")
    for number in range(1, run.graph.rounds + 1):
        for name in (outputs.MODEL, "state"):
            run.store.remove(run.graph.step("train", number) / name)


def trial_of(run: Run, exams: Sequence[str], tasks: ExamTasks | None, jobs: int) -> Trial:
    checkpoints = [run.graph.checkpoint_after(number).name for number in range(run.graph.rounds + 1)]
    scored, side = run.scored(), run.harnesses.held_out or run.harnesses.train
    scores = [_scores(scored[name], side) for name in checkpoints]
    training, others = zip(*(_tokens(run, number) for number in range(1, run.graph.rounds + 1)), strict=True)
    tokens = list(accumulate(map(sum, zip(training, others, strict=True)), initial=0))
    curve = list(zip(tokens, (fmean(one.values()) for one in scores), strict=True))
    if exams:
        unseen = [name for name in exams if normalize_harness_name(name) not in run.harnesses.train]
        finals = {name: _sit(run, [name], tasks, jobs) for name in unseen}
    elif tasks:
        finals = {tasks.path.resolve().name: _sit(run, side, tasks, jobs)}
    else:
        finals = {"held-out tasks": scores[-1]}
    return Trial(curve, finals, _mixed(run), sum(others) / tokens[-1])


def _mixed(run: Run) -> float:
    sheets = (sheet for number in range(run.graph.rounds) for sheet in run.load_round_scores(number + 1))
    return fmean(len({one.reward for one in group}) > 1 for sheet in sheets for group in sheet.groups)


def _tokens(run: Run, number: int) -> tuple[int, int]:
    """A round's for training, and for all else. Evaluation and the warm start are not counted."""

    def played(*sheets: BatchScores | None) -> int:
        return sum(
            one.input_tokens + one.output_tokens for sheet in sheets if sheet for one in sheet.episodes
        )

    steps = [run.graph.step("synthesis", number), *([run.graph.probes] if number == 1 else [])]
    probes = played(*(load_if_exists(run.store, step / outputs.SCORES, BatchScores) for step in steps))
    written = run.load_synthesis(number).spending
    return played(*run.load_round_scores(number)), probes + written.input_tokens + written.output_tokens


def _sit(run: Run, harnesses: Sequence[str], tasks: ExamTasks | None, jobs: int) -> Scores:
    exam = hashlib.sha256(f"{' '.join(harnesses)} {tasks and tasks.digests}".encode()).hexdigest()[:10]
    store = FolderStore(f"{run.location}-exam-{exam}")
    if not store.exists(outputs.EVALUATION):
        shutil.rmtree(store.locate(), ignore_errors=True)
        source = tasks.path if tasks else run.location
        where = ("--tasks", source, "--harness", *harnesses, f"--set=seed={run.config.seed}")
        _lorimer(["eval", "--model", run.location, *where], Path(store.locate()), jobs)
    return _scores(
        load(store, outputs.EVALUATION, StoredEvaluation), list(map(normalize_harness_name, harnesses))
    )


def _scores(scored: ScoredCheckpoint, harnesses: Sequence[str]) -> Scores:
    return mean_by_task((one.task, one.passed) for one in scored.sheet.for_harnesses(harnesses).episodes)


def _as_toml(loaded: LoadedConfig) -> str:
    return tomlkit.dumps(loaded.config.model_dump(exclude_defaults=True))


def _lorimer(words: Sequence[object], out: Path, jobs: int) -> None:
    """A process for each, so that none inherits another's memory."""
    threads = {"OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // jobs, 1))} if jobs > 1 else {}
    command = [sys.executable, "-m", "lorimer", *map(str, words), f"--out={out}"]
    with Path(f"{out}.log").open("a") as log:
        if code := subprocess.call(command, stdout=log, stderr=log, env=os.environ | threads):
            raise LorimerError(f"`lorimer {words[0]}` ended with {code}, and {log.name} says why")
