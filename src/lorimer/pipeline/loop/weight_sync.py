"""This module carries the messages about model servers between a round's rollout and train stages.

The first rollout worker announces the servers. The trainer sends them new weights, and leaves a receipt.
Whoever finds them broken reports that, and the first worker then replaces them. All of it goes through the
store, because the stages may be in different pods.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from lorimer.core.records import Document
from lorimer.core.redaction import redact
from lorimer.inference.weight_sync import WeightsRef
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.loop.peers import live_key
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.documents import load_if_exists
from lorimer.store.ledger import WorkUnit

# The messages' names in the store.
ANNOUNCEMENT = "cue"
RECEIPT = "delivery"
SENDING = "sending"


class ServerAnnouncement(Document):
    """A ServerAnnouncement says that the servers at `url` have the weights that the round began with."""

    id: str
    url: str
    mark: str | None = None


class SyncReceipt(Document):
    """A SyncReceipt says that the announced servers now have the weights after `steps` steps of the round."""

    cue: str
    """The id of the servers' announcement."""
    steps: int


class ServerFailure(Document):
    """A ServerFailure asks the first rollout worker to replace the servers, which only it can do."""

    text: str
    is_permanent: bool = False
    """New servers would fail in the same way, so the rollout stage must stop instead."""


def find_announcement(run: Run, round_number: int) -> ServerAnnouncement | None:
    """Return the announced servers, or None if there are none or someone has reported that they failed."""
    servers = load_if_exists(run.store, live_key(round_number, ANNOUNCEMENT), ServerAnnouncement)
    if servers is None or find_server_failure(run, round_number, servers):
        return None
    return servers


def report_server_failure(
    run: Run, round_number: int, servers: ServerAnnouncement, text: str, is_permanent: bool = False
) -> None:
    run.save(live_key(round_number, servers.id), ServerFailure(text=redact(text), is_permanent=is_permanent))


def find_server_failure(run: Run, round_number: int, servers: ServerAnnouncement) -> ServerFailure | None:
    return load_if_exists(run.store, live_key(round_number, servers.id), ServerFailure)


@contextmanager
def sync_in_progress(run: Run, round_number: int) -> Iterator[None]:
    """Keep the servers running until this block ends, provided that they are still announced inside it."""
    run.save(live_key(round_number, SENDING), Document())
    try:
        yield
    finally:
        run.store.remove(live_key(round_number, SENDING))


def count_synced_steps(run: Run, round_number: int, servers: ServerAnnouncement) -> int:
    """Return how many of the round's steps the weights on these servers have taken."""
    receipt = load_if_exists(run.store, live_key(round_number, RECEIPT), SyncReceipt)
    return receipt.steps if receipt and receipt.cue == servers.id else 0


def weight_version_after(run: Run, round_number: int, steps: int) -> int:
    """Return the weight version after that many steps of that round. It counts steps across all rounds."""
    return (round_number - 1) * run.config.train.steps + steps


def key_of_model_to_train(context: RunContext, round_number: int) -> str:
    """Return the store key of the model that a round's trainer loads.

    A LoRA adapter stays on top of one model in all rounds, because merging it in 16 bits would lose small
    changes.
    """
    if context.config.train.lora_rank:
        return context.checkpoints.reference_key
    return context.checkpoints.key(context.run.graph.checkpoint_after(round_number - 1))


def find_unit_to_train_on(run: Run, round_number: int) -> WorkUnit | None:
    """Return the unit whose trainer's state and adapter a round begins with, if there is one."""
    if round_number > 1:
        return run.graph.unit("train", round_number - 1)
    return run.graph.inherited if run.load_inheritance().loads_state else None


def initial_weights(context: RunContext, round_number: int) -> WeightsRef:
    """Return the weights that the servers must have when a round begins."""
    run = context.run
    adapter = None
    unit = find_unit_to_train_on(run, round_number) if context.config.train.lora_rank else None
    if unit:
        adapter = context.checkpoints.location(unit / outputs.ADAPTER)

    model = context.checkpoints.weights(key_of_model_to_train(context, round_number))
    return model.model_copy(
        update={"adapter": adapter, "version": weight_version_after(run, round_number, 0)}
    )
