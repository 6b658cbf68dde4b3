"""Every episode that a run has stored, with where it came from."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from lorimer.errors import InputError
from lorimer.records import Batch, Episode
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.documents import find


@dataclass(frozen=True)
class Source:
    """One stored batch. Its `name` is unique in the run."""

    kind: str
    name: str
    checkpoint: str | None = None
    round: int | None = None
    step: int | None = None


@dataclass(frozen=True)
class Entry:
    id: str
    source: Source
    group: int
    episode: Episode


def entries(run: Run, kinds: Collection[str], only_passed: bool) -> Iterator[Entry]:
    if pruned := find(run.store, outputs.PRUNED, outputs.Notice):
        raise InputError(f"{run.store.locate()}: {pruned.text}")
    for source, key in _batches(run):
        if source.kind in kinds:
            for number, group in enumerate(run.load(key, Batch).groups):
                for at, episode in enumerate(group):
                    if episode.passed or not only_passed:
                        yield Entry(f"{source.name}-{number:04}-{at:02}", source, number, episode)


def _batches(run: Run) -> Iterator[tuple[Source, str]]:
    graph = run.graph
    if graph.warm_start and run.ledger.is_done(graph.warm_start):
        yield Source("demonstration", "demonstration"), graph.warm_start / outputs.DEMONSTRATIONS
    for number in range(1, run.graph.rounds + 1):
        for step in range(1, run.batch_count(number) + 1):
            source = Source("training", f"round-{number}-step-{step:04}", round=number, step=step)
            yield source, run.batch_key(number, step)
    for checkpoint in graph.checkpoints:
        if run.ledger.is_done(checkpoint.scored_by):
            source = Source("evaluation", f"evaluation-{checkpoint.name}", checkpoint.name)
            yield source, checkpoint.scored_by / outputs.EPISODES
