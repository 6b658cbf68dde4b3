"""This module chooses the episodes whose transcripts the report includes, and shortens them to fit.

Apart from a few that were caught with an unearned reward, the episodes are a random sample.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from lorimer.core.records import Batch, Evidence, TranscriptMessage
from lorimer.core.redaction import collect_secrets, mask_secrets
from lorimer.core.seeds import derive_seed
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.report.results import HeldOutResults
from lorimer.report.rounds import RoundSummary
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.base import Store
from lorimer.store.documents import is_intact_compact, parse

_MAX_CHECKPOINTS = 4
_MAX_TRAINING_BATCHES = 16
_MAX_BYTES_READ = 400_000_000
# A file of episodes that is smaller than this may be empty.
_SMALL_FILE_BYTES = 1000

_MAX_EPISODES_PER_CHECKPOINT = 300
_MAX_EPISODES_PER_TRAINING_BATCH = 48
_MAX_CAUGHT_PER_FILE = 10
# If the sample is cut to fit, a checkpoint keeps this many episodes for each one of a training batch.
_HELD_OUT_PRIORITY = 4

_MAX_TESTS = 100
_MAX_MESSAGES = 300
_MAX_EPISODE_CHARACTERS = 60_000
_MAX_MESSAGE_CHARACTERS = 8000


@dataclass(frozen=True)
class EpisodeFile:
    """An episode file is one stored batch: a checkpoint's evaluation, or a training step."""

    title: str
    key: str
    scores: BatchScores
    is_held_out: bool


class _UnparsedBatch(msgspec.Struct):
    groups: list[list[msgspec.Raw]]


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


def sample_episodes(store: Store, files: Sequence[EpisodeFile]) -> list[dict[str, Any]]:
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
        if _is_emptied(data, store.locate(file.key)):
            continue
        rank_step = 1 if file.is_held_out else _HELD_OUT_PRIORITY
        ranked += [(index * rank_step, episode) for index, episode in enumerate(_sample_file(file, data))]
    return [episode for _, episode in sorted(ranked, key=lambda pair: pair[0])]


def _is_emptied(data: bytes, location: str) -> bool:
    """Return whether a batch's episodes were pruned or discarded. A damaged file raises an error."""
    needs_parsing = len(data) < _SMALL_FILE_BYTES or not is_intact_compact(data)
    return needs_parsing and not parse(data, Batch, location).groups


def _sample_file(file: EpisodeFile, data: bytes) -> Iterator[dict[str, Any]]:
    """Yield a sample that depends only on tasks and harnesses, so every checkpoint shows the same ones."""
    scores = file.scores.episodes
    shuffled = sorted(
        range(len(scores)), key=lambda index: derive_seed(scores[index].task, scores[index].harness)
    )
    limit = _MAX_EPISODES_PER_CHECKPOINT if file.is_held_out else _MAX_EPISODES_PER_TRAINING_BATCH
    caught = [index for index, score in enumerate(scores) if score.is_caught]
    indices = list(dict.fromkeys([*caught[:_MAX_CAUGHT_PER_FILE], *shuffled[:limit]]))

    for index, episode in zip(indices, _parse_episodes(data, indices), strict=True):
        messages = [TranscriptMessage.model_validate(message) for message in episode["transcript"]]
        yield {
            "source": file.title,
            **scores[index].model_dump(exclude={"branches"}),
            "messages": _shorten_transcript(messages),
            "evidence": _shorten_evidence(episode.get("evidence")),
        }


def _parse_episodes(data: bytes, indices: Sequence[int]) -> list[dict[str, Any]]:
    """Parse only the chosen episodes. Token ids make up most of a file, so the others are skipped."""
    try:
        groups = msgspec.json.decode(data, type=_UnparsedBatch).groups
    except msgspec.DecodeError:  # msgspec refuses a lone surrogate, which a harness can send.
        episodes = [episode for group in json.loads(data)["groups"] for episode in group]
        return [episodes[index] for index in indices]
    unparsed = [episode for group in groups for episode in group]
    return [json.loads(bytes(unparsed[index])) for index in indices]


def _shorten_evidence(stored: dict[str, Any] | None) -> dict[str, Any] | None:
    if stored is None:
        return None
    evidence = Evidence.model_validate(stored)
    tests = list(evidence.tests.items())[:_MAX_TESTS]
    left_out = evidence.tests_left_out + len(evidence.tests) - len(tests)
    return evidence.model_dump() | {"tests": tests, "tests_left_out": left_out}


def _shorten_transcript(messages: list[TranscriptMessage]) -> list[tuple[str, str]]:
    """Return each message's role and text, leaving out the middle of whatever is too long."""
    secrets = collect_secrets()  # The first release stored episodes without masking them.
    shown = [(message.role, mask_secrets(_render_message(message), secrets)) for message in messages]

    excess = len(shown) - _MAX_MESSAGES
    if excess > 0:
        shown[_MAX_MESSAGES // 2 : -_MAX_MESSAGES // 2] = [("gap", f"{excess:,} messages are left out")]

    limit = _MAX_MESSAGE_CHARACTERS
    while sum(min(len(text), limit) for _, text in shown) > _MAX_EPISODE_CHARACTERS:
        limit = limit * 3 // 4
    return [(role, _cut_middle(text, limit)) for role, text in shown]


def _render_message(message: TranscriptMessage) -> str:
    if message.written is not None:
        return message.written
    calls = [f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}" for call in message.tool_calls]
    return "\n".join(part for part in (message.reasoning, message.text, *calls) if part)


def _cut_middle(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n… {len(text) - limit:,} characters are left out …\n{text[-limit // 2 :]}"
