"""This module chooses the episodes whose transcripts the report includes, and shortens them to fit.

Apart from a few that were caught with an unearned reward, the episodes are a random sample.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lorimer.core.records.tasks import PoolTask
from lorimer.core.seeds import derive_seed
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.report.embedded_data import share_repeated_texts
from lorimer.report.episode_view import ViewLimits, build_episode_view
from lorimer.report.results import HeldOutResults
from lorimer.report.rounds import RoundSummary
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.base import Store
from lorimer.store.batches.reading import pick_texts

_MAX_CHECKPOINTS = 4
_MAX_TRAINING_BATCHES = 16
# Only batches in format 1, which have their tokens in the same file, come near this.
_MAX_BYTES_READ = 400_000_000

_MAX_EPISODES_PER_CHECKPOINT = 300
_MAX_EPISODES_PER_TRAINING_BATCH = 48
_MAX_CAUGHT_PER_FILE = 10
# If the sample is cut to fit, a checkpoint keeps this many episodes for each one of a training batch.
_HELD_OUT_PRIORITY = 4

_LIMITS = ViewLimits(
    messages=300,
    tests=100,
    text_characters=8000,
    transcript_characters=60_000,
    opening_characters=250_000,
    later_prompt_characters=60_000,
)


@dataclass(frozen=True)
class EpisodeFile:
    """An episode file is one stored batch: a checkpoint's evaluation, or a training step."""

    title: str
    key: str
    scores: BatchScores
    is_held_out: bool


def choose_episode_files(
    run: Run,
    evaluations: Mapping[str, BatchScores],
    results: HeldOutResults | None,
    rounds: Sequence[RoundSummary],
) -> list[EpisodeFile]:
    """Choose a few checkpoints' evaluations and evenly spaced training steps, each newest first."""
    by_priority = [results.last, results.start, *evaluations] if results else []
    chosen = list(dict.fromkeys(by_priority))[:_MAX_CHECKPOINTS]
    keys = {checkpoint.name: checkpoint.scored_by / outputs.EPISODES for checkpoint in run.graph.checkpoints}
    files = [
        EpisodeFile(name, keys[name], evaluations[name], is_held_out=True)
        for name in reversed(list(evaluations))
        if name in chosen
    ]

    steps = [
        (summary.number, step, scores) for summary in rounds for step, scores in enumerate(summary.batches, 1)
    ]
    stride = max(math.ceil(len(steps) / _MAX_TRAINING_BATCHES), 1)
    for number, step, scores in steps[::-stride]:
        title = f"training, round {number}, step {step}"
        files.append(EpisodeFile(title, run.batch_key(number, step), scores, is_held_out=False))
    return files


def sample_episodes(
    store: Store, files: Sequence[EpisodeFile], tasks: Sequence[PoolTask]
) -> list[dict[str, Any]]:
    """Sample episodes from files that are given in order of priority.

    The files are interleaved, so the result can be cut anywhere and still hold some episodes of each.
    """
    ranked = []
    bytes_read = 0
    for file in files:
        if bytes_read > _MAX_BYTES_READ and not file.is_held_out:
            break
        data = store.read(file.key)
        bytes_read += len(data)
        rank_step = 1 if file.is_held_out else _HELD_OUT_PRIORITY
        sample = _sample_file(store, file, data)
        ranked += [(index * rank_step, episode) for index, episode in enumerate(sample)]

    families = {task.name: task.family for task in tasks}
    episodes = [episode for _, episode in sorted(ranked, key=lambda pair: pair[0])]
    return share_repeated_texts([episode | {"family": families.get(episode["task"])} for episode in episodes])


def _sample_file(store: Store, file: EpisodeFile, data: bytes) -> list[dict[str, Any]]:
    """Return a sample that depends only on tasks and harnesses, so each checkpoint shows the same ones."""
    scores = file.scores.episodes
    shuffled = sorted(
        range(len(scores)), key=lambda index: derive_seed(scores[index].task, scores[index].harness)
    )
    limit = _MAX_EPISODES_PER_CHECKPOINT if file.is_held_out else _MAX_EPISODES_PER_TRAINING_BATCH
    caught = [index for index, score in enumerate(scores) if score.is_caught]
    indices = list(dict.fromkeys([*caught[:_MAX_CAUGHT_PER_FILE], *shuffled[:limit]]))

    # Stored order needs the fewest reads. A batch that was pruned or discarded gives no texts.
    in_stored_order = sorted(indices)
    shown = {}
    for index, texts in zip(
        in_stored_order, pick_texts(store, file.key, data, in_stored_order), strict=False
    ):
        shown[index] = {"source": file.title, **build_episode_view(scores[index], texts, _LIMITS)}
    return [shown[index] for index in indices if index in shown]
