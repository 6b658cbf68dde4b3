"""This module chooses which of a stage's files the page needs, and parses each into rows of the index.

An episode's id is a hash of its stage, task, harness, reward and duration. Those stay the same when the
episode moves from its journal into a batch, and when pruning leaves only its score.
"""

import hashlib
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lorimer.core.records.episodes import BatchOf, LostEpisode
from lorimer.core.records.steps import StepMetrics
from lorimer.evaluation.batch_scores import BatchScores, EpisodeScore
from lorimer.runs import outputs
from lorimer.store.base import Store
from lorimer.store.batches.index import BatchIndex, Row, parse_batch
from lorimer.store.documents import load, parse
from lorimer.store.ledger import DROPPED, JOURNAL
from lorimer.watch.reading.figures import summarize_batch, summarize_evaluation, summarize_update
from lorimer.watch.reading.scanner import Snapshot
from lorimer.watch.reading.stages import Stage

FileRole = Literal["journal", "batch", "scores", "update"]

_STEP_FILE = re.compile(r"(batch|update)-(\d+)\.json")
_ID_DIGITS = 16


class StoredFile(NamedTuple):
    """A StoredFile is one version of a file. `step` is 0 outside training."""

    key: str
    written: float
    role: FileRole
    stage: Stage
    step: int = 0


class FoundEpisode(NamedTuple):
    """A FoundEpisode is one episode of a file. `texts` is None if the run has not kept its transcript."""

    id: str
    export_id: str | None
    group: str
    score: EpisodeScore
    seconds: float
    problem: str
    texts: Row | None


@dataclass(frozen=True)
class FileContents:
    episodes: list[FoundEpisode] = field(default_factory=list)
    dropped: list[LostEpisode] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)


def list_files(snapshot: Snapshot, stage: Stage) -> Iterator[StoredFile]:
    """Yield the files that hold a stage's episodes or its trainer's figures."""
    for key, written in stage.files.items():
        name = posixpath.basename(key)
        step_file = _STEP_FILE.fullmatch(name)
        if f"{JOURNAL}/" in key:
            was_run_again = f"/{DROPPED}/" in key and key.replace(f"/{DROPPED}/", "/") in stage.files
            if stage.state == "begun" and not was_run_again:
                yield StoredFile(key, written, "journal", stage, _find_planned_step(snapshot, stage, key))
        elif step_file and stage.round:
            role: FileRole = "batch" if step_file[1] == "batch" else "update"
            yield StoredFile(key, written, role, stage, int(step_file[2]))
        elif name in (outputs.EPISODES, outputs.DEMONSTRATIONS):
            yield StoredFile(key, written, "batch", stage)
        elif name == outputs.SCORES and stage.kind == "probe":
            yield StoredFile(key, written, "scores", stage)


def _find_planned_step(snapshot: Snapshot, stage: Stage, key: str) -> int:
    """Return the step that a journal's group was started for. A slow group may join a later one."""
    if stage.kind != "training" or snapshot.run is None:
        return 0
    journal = key.partition(f"{JOURNAL}/")[2].partition("/")[0]
    if journal.startswith("step-"):  # Release 0.1.0 kept one journal for all the groups of a step.
        return int(journal.removeprefix("step-"))
    return int(journal) // snapshot.run.config.train.tasks_per_step + 1


def read_file(store: Store, file: StoredFile, seen_harnesses: list[str]) -> FileContents:
    """Parse a file. Raise FileNotFoundError if it has gone since it was listed."""
    data = store.read(file.key)
    location = store.locate(file.key)
    if file.role == "update":
        return FileContents(figures=summarize_update(parse(data, StepMetrics, location)))

    batch: BatchOf[Any] | None = None
    if file.role == "scores":
        scores = parse(data, BatchScores, location)
    else:
        batch = parse_batch(data, location)
        scores = BatchScores.from_batch(batch)
        if not batch.groups and not batch.lost:  # It has been pruned, or discarded as damaged.
            batch = None
            scores = load(store, outputs.scores_key(file.key), BatchScores)

    figures: dict[str, Any] = {}
    if file.role == "batch" and scores.episodes and file.stage.kind == "training":
        figures = summarize_batch(scores)
    elif file.role == "batch" and scores.episodes and file.stage.kind == "evaluation":
        figures = summarize_evaluation(scores, seen_harnesses)
    return FileContents(list(_list_episodes(file, scores, batch)), _list_dropped(scores, batch), figures)


def _list_episodes(
    file: StoredFile, scores: BatchScores, batch: BatchOf[Any] | None
) -> Iterator[FoundEpisode]:
    stored = batch.episodes if batch else []
    has_seconds = len(scores.episode_seconds) == len(scores.episodes)
    export_name = _name_as_exported(file)
    group_sizes: Counter[int] = Counter()

    for position, score in enumerate(scores.episodes):
        seconds = scores.episode_seconds[position] if has_seconds else 0.0
        texts = None
        problem = ""
        if isinstance(batch, BatchIndex):
            texts = stored[position].texts
            problem = stored[position].problem
        elif batch:  # In format 1, the texts are in the batch's own file.
            texts = Row(part=file.key, number=position)
            problem = stored[position].summarize().problem

        # Without a duration, only its place tells an episode from others with the same score.
        distinction = seconds or (file.key, position)
        episode_id = _hash(file.stage.key, score.task, score.harness, score.reward, distinction)
        export_id = export_name and f"{export_name}-{score.group:04}-{group_sizes[score.group]:02}"
        group_sizes[score.group] += 1
        yield FoundEpisode(
            episode_id, export_id, _identify_group(file, score), score, seconds, problem, texts
        )


def _identify_group(file: StoredFile, score: EpisodeScore) -> str:
    """Outside training, a group is all of a stage's episodes of one task under one harness."""
    if file.stage.kind != "training":
        return _hash(file.stage.key, score.task, score.harness)
    if file.role == "journal":
        return _hash(posixpath.dirname(file.key), score.task, score.harness)
    return _hash(file.key, score.group)


def _name_as_exported(file: StoredFile) -> str | None:
    """Return how the ids that `lorimer export` gives to this file's episodes begin."""
    if file.role != "batch":
        return None
    if file.stage.kind == "training":
        return f"round-{file.stage.round}-step-{file.step:04}"
    return f"evaluation-{file.stage.checkpoint}" if file.stage.kind == "evaluation" else "demonstration"


def _list_dropped(scores: BatchScores, batch: BatchOf[Any] | None) -> list[LostEpisode]:
    """Release 0.1.0 kept only one error for each batch, which is then shown with its last dropped episode."""
    dropped = list(scores.lost)
    if dropped and batch and batch.last_failure and not dropped[-1].error:
        dropped[-1] = dropped[-1].model_copy(update={"error": batch.last_failure})
    return dropped


def _hash(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:_ID_DIGITS]
