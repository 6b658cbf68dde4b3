"""This module reads every episode that a run or an evaluation has stored, and masks any secrets in it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lorimer.core.errors import InputError
from lorimer.core.records.episodes import EpisodeOutcome
from lorimer.core.records.texts import EpisodeTexts
from lorimer.core.redaction import collect_episode_secrets, mask_secrets
from lorimer.core.tokens import CallTokens
from lorimer.evaluation.scored_checkpoint import StoredEvaluation
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.base import Store
from lorimer.store.batches.index import open_batch
from lorimer.store.batches.reading import stream_episodes
from lorimer.store.documents import load_if_exists


@dataclass(frozen=True)
class BatchSource:
    """A batch's source says which part of a run it came from. Its `name` is unique within the run."""

    kind: str
    name: str
    checkpoint: str | None = None
    round: int | None = None
    step: int | None = None


@dataclass(frozen=True)
class ExportedEpisode:
    """An exported episode has an id that is unique within the run, and knows its batch and its group."""

    id: str
    source: BatchSource
    group: int
    outcome: EpisodeOutcome
    calls: Sequence[CallTokens]
    texts: EpisodeTexts


def list_stored_batches(store: Store) -> tuple[str, Iterable[tuple[BatchSource, str]]]:
    """Return the model's name, and the source and store key of each batch of a run or an evaluation."""
    evaluation = load_if_exists(store, outputs.EVALUATION, StoredEvaluation)
    if evaluation:
        return evaluation.model, [(_describe_evaluation(evaluation.checkpoint), outputs.EPISODES)]

    if not store.exists(outputs.RUN_FILE):
        raise InputError(f"{store.locate()} holds no run, and no finished `lorimer eval`")
    pruned = load_if_exists(store, outputs.PRUNED, outputs.Notice)
    if pruned:
        raise InputError(f"{store.locate()}: {pruned.text}")
    run = Run(store)
    return run.config.model, _list_run_batches(run)


def read_episodes(
    store: Store, batches: Iterable[tuple[BatchSource, str]], kinds: Collection[str], only_passed: bool
) -> Iterator[ExportedEpisode]:
    """Yield the episodes of the batches of these kinds, holding only a few at a time."""
    secrets = collect_episode_secrets()
    for source, key in batches:
        if source.kind in kinds:
            for exported in _read_batch(store, source, key, only_passed):
                yield _remove_secrets(exported, secrets)


def _read_batch(store: Store, source: BatchSource, key: str, only_passed: bool) -> Iterator[ExportedEpisode]:
    batch = open_batch(store, key)
    outcomes: Sequence[EpisodeOutcome] = batch.episodes
    groups: Sequence[Sequence[EpisodeOutcome]] = batch.groups
    places = [(group, index) for group, episodes in enumerate(groups) for index in range(len(episodes))]
    positions = [position for position, outcome in enumerate(outcomes) if outcome.passed or not only_passed]

    for position, (calls, texts) in zip(positions, stream_episodes(store, batch, positions), strict=True):
        group, index = places[position]
        episode_id = f"{source.name}-{group:04}-{index:02}"
        yield ExportedEpisode(episode_id, source, group, outcomes[position], calls, texts)


def _list_run_batches(run: Run) -> Iterator[tuple[BatchSource, str]]:
    graph = run.graph
    if graph.warm_start and run.ledger.is_done(graph.warm_start):
        yield BatchSource("demonstration", "demonstration"), graph.warm_start / outputs.DEMONSTRATIONS

    for number in range(1, graph.rounds + 1):
        for step in range(1, run.batch_count(number) + 1):
            source = BatchSource("training", f"round-{number}-step-{step:04}", round=number, step=step)
            yield source, run.batch_key(number, step)

    for checkpoint in graph.checkpoints:
        if run.ledger.is_done(checkpoint.scored_by):
            yield _describe_evaluation(checkpoint.name), checkpoint.scored_by / outputs.EPISODES


def _describe_evaluation(checkpoint: str) -> BatchSource:
    return BatchSource("evaluation", f"evaluation-{checkpoint}", checkpoint)


def _remove_secrets(episode: ExportedEpisode, secrets: Mapping[str, str]) -> ExportedEpisode:
    """Mask an episode's secrets, which the first release stored unmasked.

    An episode that held a secret also loses its token ids, since the secret could be decoded from them.
    """
    masked = mask_texts(episode.texts, secrets)
    return episode if masked is episode.texts else replace(episode, calls=[], texts=masked)


def mask_texts(texts: EpisodeTexts, secrets: Mapping[str, str]) -> EpisodeTexts:
    """Return a copy of an episode's texts with these secrets masked, or the same texts if they hold none."""
    if not secrets:
        return texts
    values = texts.model_dump()
    masked = _mask_recursively(values, secrets)
    return texts if masked == values else EpisodeTexts.model_validate(masked)


def _mask_recursively(value: Any, secrets: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _mask_recursively(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_mask_recursively(item, secrets) for item in value]
    return mask_secrets(value, secrets) if isinstance(value, str) else value
