"""Every episode that a run or an evaluation has stored, with where it came from."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from lorimer.core.errors import InputError
from lorimer.core.records import Batch, Episode
from lorimer.core.redaction import collect_episode_secrets
from lorimer.evaluation.scored_checkpoint import StoredEvaluation
from lorimer.export.masking import without_secrets
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.base import Store
from lorimer.store.documents import load, load_if_exists


@dataclass(frozen=True)
class BatchSource:
    """One stored batch. Its `name` is unique in the run."""

    kind: str
    name: str
    checkpoint: str | None = None
    round: int | None = None
    step: int | None = None


@dataclass(frozen=True)
class ExportedEpisode:
    id: str
    source: BatchSource
    group: int
    episode: Episode


def list_stored_batches(store: Store) -> tuple[str, Iterable[tuple[BatchSource, str]]]:
    """Return the model's name, and each batch with its key, of a run or of an `eval --out` folder."""
    if evaluation := load_if_exists(store, outputs.EVALUATION, StoredEvaluation):
        return evaluation.model, [(_evaluation_of(evaluation.checkpoint), outputs.EPISODES)]
    if not store.exists(outputs.RUN_FILE):
        raise InputError(f"{store.locate()} holds no run, and no finished `lorimer eval`")
    if pruned := load_if_exists(store, outputs.PRUNED, outputs.Notice):
        raise InputError(f"{store.locate()}: {pruned.text}")
    run = Run(store)
    return run.config.model, _batches(run)


def read_episodes(
    store: Store, batches: Iterable[tuple[BatchSource, str]], kinds: Collection[str], only_passed: bool
) -> Iterator[ExportedEpisode]:
    secrets = collect_episode_secrets()
    for source, key in batches:
        if source.kind in kinds:
            for number, group in enumerate(load(store, key, Batch).groups):
                for at, episode in enumerate(group):
                    if episode.passed or not only_passed:
                        name = f"{source.name}-{number:04}-{at:02}"
                        yield ExportedEpisode(name, source, number, without_secrets(episode, secrets))


def _batches(run: Run) -> Iterator[tuple[BatchSource, str]]:
    graph = run.graph
    if graph.warm_start and run.ledger.is_done(graph.warm_start):
        yield BatchSource("demonstration", "demonstration"), graph.warm_start / outputs.DEMONSTRATIONS
    for number in range(1, run.graph.rounds + 1):
        for step in range(1, run.batch_count(number) + 1):
            source = BatchSource("training", f"round-{number}-step-{step:04}", round=number, step=step)
            yield source, run.batch_key(number, step)
    for checkpoint in graph.checkpoints:
        if run.ledger.is_done(checkpoint.scored_by):
            yield _evaluation_of(checkpoint.name), checkpoint.scored_by / outputs.EPISODES


def _evaluation_of(checkpoint: str) -> BatchSource:
    return BatchSource("evaluation", f"evaluation-{checkpoint}", checkpoint)
