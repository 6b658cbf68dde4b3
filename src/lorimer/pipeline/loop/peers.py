"""This module lets a round's stages, when they run side by side, wait for each other and notice a death.

Each process writes heartbeats to the store. A process that waits for another watches that one's heartbeats.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from lorimer.cluster.stage_pod import find_stuck_stage, get_stage_pod
from lorimer.core.concurrency import send_heartbeats
from lorimer.core.errors import InputError, LorimerError, UpstreamStageError
from lorimer.core.records import Document
from lorimer.core.redaction import redact
from lorimer.runs.run import Run
from lorimer.store.documents import load_if_exists, save
from lorimer.store.locations import is_remote

# After this many missed heartbeats, the cluster is asked whether the peer's pod is waiting for a node.
_MISSED_HEARTBEATS = 3


class Heartbeat(Document):
    """A Heartbeat has a new random `beat` each time. A process's last one may say why it failed."""

    beat: str
    failure: str = ""


def live_key(round_number: int, name: str = "") -> str:
    """Return the key of a message between a round's running stages. Each launch of the round clears them."""
    return f"round-{round_number}/.live/{name}".rstrip("/")


def process_name(stage: str, worker: int) -> str:
    """Return the name of a worker's lock and heartbeat, such as `rollout` or `rollout-2`."""
    return stage if worker == 1 else f"{stage}-{worker}"


@dataclass(frozen=True)
class Peers:
    """Peers gives one process its view of the others that work on the same round."""

    run: Run
    round_number: int
    heartbeat_seconds: float = 5
    timeout_seconds: float = 120
    # A failure from before the wait began counts only after this long, since its stage may be restarting.
    grace_seconds: float = 45
    # The timeout for a peer that has not sent its first heartbeat yet.
    start_timeout_seconds: float = 3600

    @property
    def poll_seconds(self) -> float:
        """The time between two looks at the store."""
        return min(self.heartbeat_seconds, 0.5 if is_remote(self.run.store.locate()) else 0.1)

    @contextmanager
    def heartbeat(self, name: str) -> Iterator[None]:
        """Send heartbeats during the block, and tell the peers if it fails.

        An interrupt is not a failure, because the orchestrator may start the stage again.
        """
        try:
            with send_heartbeats(lambda: self._send(name), self.heartbeat_seconds):
                yield
        except Exception as error:
            with suppress(LorimerError, OSError):
                self._send(name, failure=redact(str(error) or repr(error)))
            raise

    def wait(self, peer: str, is_ready: Callable[[], bool]) -> None:
        """Wait until `is_ready`, and raise if that peer fails or goes silent first."""
        monitor = self.watch(peer)
        while not is_ready():
            monitor.check()
            time.sleep(self.poll_seconds)

    def watch(self, peer: str) -> "HeartbeatMonitor":
        return HeartbeatMonitor(self, peer)

    def _send(self, name: str, failure: str = "") -> None:
        heartbeat = Heartbeat(beat=uuid.uuid4().hex, failure=failure)
        save(self.run.store, live_key(self.round_number, name), heartbeat)


class HeartbeatMonitor:
    """A HeartbeatMonitor watches one peer, from the moment that it is made.

    It compares heartbeats with each other and never with a clock, because machines' clocks may differ.
    """

    def __init__(self, peers: Peers, peer: str) -> None:
        self._peers = peers
        self._peer = peer
        self._initial = self._read()
        self._latest = self._initial

        now = time.monotonic()
        self._silent_since = now
        self._stuck_since = now
        self._cluster_asked_at = now

    def check(self) -> None:
        """Raise if the peer has failed, has gone silent, or cannot get a node."""
        peers = self._peers
        name = f"round-{peers.round_number}/{self._peer}"
        now = time.monotonic()
        heartbeat = self._read()
        if heartbeat != self._latest:
            self._latest = heartbeat
            self._silent_since = now
            self._stuck_since = now

        if heartbeat and heartbeat.failure:
            is_new = heartbeat != self._initial
            if is_new or now - self._silent_since > peers.grace_seconds:
                raise UpstreamStageError(f"{name} failed: {heartbeat.failure}")

        if (
            now - max(self._cluster_asked_at, self._silent_since)
            > _MISSED_HEARTBEATS * peers.heartbeat_seconds
        ):
            self._allow_for_pending_pod(now)

        timeout = peers.timeout_seconds if heartbeat else peers.start_timeout_seconds
        if now - self._silent_since > timeout:
            raise LorimerError(f"{name} was silent for {timeout:g} s")

    def _allow_for_pending_pod(self, now: float) -> None:
        """Excuse the silence while the peer's pod, or the orchestrator's retry of it, waits for a node."""
        self._cluster_asked_at = now
        stage_pod = get_stage_pod()
        stuck = find_stuck_stage(stage_pod, self._peers.run.config.pending_timeouts) if stage_pod else None
        if not stuck:
            self._stuck_since = now
        elif now - self._stuck_since > stuck.seconds:
            raise InputError(f"{self._peer} {stuck.problem}")
        else:
            self._silent_since = now

    def _read(self) -> Heartbeat | None:
        return load_if_exists(
            self._peers.run.store, live_key(self._peers.round_number, self._peer), Heartbeat
        )
