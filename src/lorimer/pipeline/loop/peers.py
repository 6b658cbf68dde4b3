"""Stages of a round as separate processes: each waits for another's output, and notices when it has died."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lorimer.cluster.stage_pod import get_stage_pod
from lorimer.core.concurrency import send_heartbeats
from lorimer.core.errors import InputError, LorimerError, UpstreamStageError
from lorimer.core.records import Document
from lorimer.core.redaction import redact
from lorimer.runs.run import Run
from lorimer.store.documents import load_if_exists, save
from lorimer.store.locations import is_remote

if TYPE_CHECKING:
    from lorimer.cluster.stage_pod import StuckStage


class Pulse(Document):
    beat: str
    failure: str = ""


def live_key(number: int, name: str = "") -> str:
    """What a round's stages tell each other while they run. Each launch of the round clears it."""
    return f"round-{number}/.live/{name}".rstrip("/")


def process_name(stage: str, worker: int) -> str:
    return stage if worker == 1 else f"{stage}-{worker}"


@dataclass(frozen=True)
class Peers:
    run: Run
    number: int
    beat_seconds: float = 5
    patience_seconds: float = 120
    grace_seconds: float = 45  # for an earlier failure's retry to show itself
    start_seconds: float = 3600

    @contextmanager
    def heartbeat(self, name: str) -> Iterator[None]:
        """Tells a failure too. Being stopped is none: the engine may start the stage again."""
        try:
            with send_heartbeats(lambda: self._beat(name), self.beat_seconds):
                yield
        except Exception as error:
            with suppress(LorimerError, OSError):
                self._beat(name, redact(str(error) or repr(error)))
            raise

    def _beat(self, name: str, failure: str = "") -> None:
        save(self.run.store, live_key(self.number, name), Pulse(beat=uuid.uuid4().hex, failure=failure))

    def wait(self, other: str, is_there: Callable[[], bool]) -> None:
        watch = self.watch(other)
        while not is_there():
            next(watch)
            time.sleep(self.poll_seconds)

    @property
    def poll_seconds(self) -> float:
        return min(self.beat_seconds, 0.5 if is_remote(self.run.store.locate()) else 0.1)

    def watch(self, other: str) -> Iterator[None]:
        """Each step raises if the other has failed, or has gone silent since this was called."""
        return self._watch(other, load_if_exists(self.run.store, live_key(self.number, other), Pulse))

    def _watch(self, other: str, first: Pulse | None) -> Iterator[None]:
        """Beats are compared with each other, never with a clock, which may differ between machines."""
        store, who, last = self.run.store, f"round-{self.number}/{other}", first
        changed = looked = unstuck = time.monotonic()
        while True:
            now, pulse = time.monotonic(), load_if_exists(store, live_key(self.number, other), Pulse)
            if pulse != last:
                last, changed, unstuck = pulse, now, now
            if pulse and pulse.failure and (pulse != first or now - changed > self.grace_seconds):
                raise UpstreamStageError(f"{who} failed: {pulse.failure}")
            if min(now - looked, now - changed) > 3 * self.beat_seconds:
                looked = now
                if not (stuck := self._stuck_stage()):
                    unstuck = now
                elif now - unstuck > stuck.seconds:
                    raise InputError(f"{other} {stuck.problem}")
                else:
                    changed = now  # it, or the engine's retry of it, is waiting for a node
            limit = self.patience_seconds if pulse else self.start_seconds
            if now - changed > limit:
                raise LorimerError(f"{who} was silent for {limit:g} s")
            yield

    def _stuck_stage(self) -> "StuckStage | None":
        if (site := get_stage_pod()) is None:
            return None
        from lorimer.cluster.stage_pod import find_stuck_stage

        return find_stuck_stage(site, self.run.config.pending_timeouts)
