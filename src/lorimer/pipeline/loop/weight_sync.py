"""What a round's rollout and train stages tell each other about the model servers."""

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

SENDING = "sending"


class ServerAnnouncement(Document):
    """From the first rollout worker: servers at `url` have the weights that the round began with."""

    id: str
    url: str
    mark: str | None = None


class SyncReceipt(Document):
    """From the trainer: that cue's servers now have the weights after this many of the round's steps."""

    cue: str
    steps: int


class Complaint(Document):
    """From anyone whom those servers failed. The first worker alone can replace them."""

    text: str


def find_announcement(run: Run, number: int) -> ServerAnnouncement | None:
    """None while its servers are complained of."""
    cue = load_if_exists(run.store, live_key(number, "cue"), ServerAnnouncement)
    return None if cue is None or find_server_failure(run, number, cue) else cue


def report_server_failure(run: Run, number: int, cue: ServerAnnouncement, text: str) -> None:
    run.save(live_key(number, cue.id), Complaint(text=redact(text)))


def find_server_failure(run: Run, number: int, cue: ServerAnnouncement) -> Complaint | None:
    return load_if_exists(run.store, live_key(number, cue.id), Complaint)


@contextmanager
def sync_in_progress(run: Run, number: int) -> Iterator[None]:
    """Servers whose cue is still there inside this block stay until it ends."""
    run.save(live_key(number, SENDING), Document())
    try:
        yield
    finally:
        run.store.remove(live_key(number, SENDING))


def count_synced_steps(run: Run, number: int, cue: ServerAnnouncement) -> int:
    delivery = load_if_exists(run.store, live_key(number, "delivery"), SyncReceipt)
    return delivery.steps if delivery and delivery.cue == cue.id else 0


def weight_version_after(run: Run, number: int, steps: int) -> int:
    return (number - 1) * run.config.train.steps + steps


def key_of_model_to_train(context: RunContext, number: int) -> str:
    """An adapter stays over one model in all rounds. Merging it in 16 bits would lose small changes."""
    return context.checkpoints.key(
        context.run.graph.checkpoint_after(0 if context.config.train.lora_rank else number - 1)
    )


def initial_weights(context: RunContext, number: int) -> WeightsRef:
    run, adapter = context.run, None
    if context.config.train.lora_rank and number > 1:
        adapter = context.checkpoints.location(run.graph.step("train", number - 1) / outputs.ADAPTER)
    changes = {"adapter": adapter, "version": weight_version_after(run, number, 0)}
    return context.checkpoints.weights(key_of_model_to_train(context, number)).model_copy(update=changes)
