"""This module defines what a stage and its workers tell each other through the store.

Each file has one writer, and holds that writer's whole state. So the store needs no conditional writes, and
a reader that misses one version of a file loses nothing.
"""

from typing import Literal

from pydantic import Field

from lorimer.core.records import Document, Record
from lorimer.core.records.tasks import PoolTask
from lorimer.store.base import Store
from lorimer.store.batches.index import EpisodeEntry
from lorimer.store.locations import is_remote
from lorimer.synthesis.gate.check import GateResult

FOLDER = ".workers"
LEASE_KEY = f"{FOLDER}/lease.json"
RENEW_SECONDS = 5.0
# A stage or a worker that has written nothing new for this long counts as gone.
SILENCE_SECONDS = 60.0


class Work(Record):
    """Work says what a set of workers does. Episodes are sampled at `url`, from the weights with `mark`."""

    kind: Literal["gate", "episodes", "demonstrations"]
    url: str = ""
    mark: str | None = None


class Lease(Document):
    """A Lease says that a stage still wants the workers of the Job named `job`."""

    job: str
    work: Work
    renewals: int
    """The workers watch this number grow, so the machines' clocks need not agree."""


class EpisodeRequest(Record):
    """An EpisodeRequest asks for one episode, which is to be stored in the folder `journal`."""

    task: PoolTask
    harness: str
    tool_variant: int
    seed: int
    journal: str


class GateRequest(Record):
    """A GateRequest asks for the gate's result for one task, which the stage has uploaded as `upload`."""

    name: str
    upload: str
    folder: str
    """The task lies here in the stage's pod. Messages about the task name this path."""
    is_eval_only: bool
    is_model_written: bool
    has_reward: bool


class Failure(Record):
    """A Failure is the reply to a request that a worker could not carry out."""

    error: str


Request = EpisodeRequest | GateRequest
Reply = EpisodeEntry | GateResult | Failure


class Inbox(Document):
    """An Inbox holds, by their ids, the requests for which the stage awaits one worker's replies."""

    requests: dict[str, Request] = Field(default_factory=dict)
    cache_share: float = 0.0
    """The worker's episodes may fill this part of each replica's prefix cache."""


class Outbox(Document):
    """An Outbox is a worker's heartbeat, with its replies to the requests that are still in its inbox."""

    beat: int
    replies: dict[str, Reply] = Field(default_factory=dict)
    failure: str = ""
    """This says why the worker has stopped, if it has."""


def inbox_key(job: str, worker: str) -> str:
    return f"{FOLDER}/{job}/inboxes/{worker}"


def outbox_key(job: str, worker: str = "") -> str:
    """Return the key of a worker's outbox, or of the folder that holds them all."""
    return f"{FOLDER}/{job}/outboxes/{worker}".rstrip("/")


def choose_poll_seconds(store: Store) -> float:
    """Return the time between two looks at the store."""
    return 1.0 if is_remote(store.locate()) else 0.05
