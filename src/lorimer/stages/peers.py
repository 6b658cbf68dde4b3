"""Rollout and train as two processes: each waits for the other's output, and notices when it has died."""

import threading
import time
import uuid
from dataclasses import dataclass, field

from lorimer.errors import LorimerError
from lorimer.stages.run import Run
from lorimer.store.ledger import Step

_HEARTBEAT = "heartbeat"


@dataclass
class Peers:
    run: Run
    own: Step
    other: Step
    beat_seconds: float = 5
    patience_seconds: float = 120
    start_seconds: float = 3600  # the other's pod may be queueing for a GPU
    _stopped: threading.Event = field(default_factory=threading.Event)

    def __enter__(self) -> "Peers":
        self._other_has_moved = False
        self._last_beat = self._other_beat()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._heart.join()

    def wait_for(self, key: str) -> None:
        """Beats are compared with each other, never with a clock, which may differ between machines."""
        last_change = time.monotonic()
        while not (self.run.ledger.has_begun(self.other) and self.run.store.exists(key)):
            if (beat := self._other_beat()) != self._last_beat:
                self._last_beat, self._other_has_moved, last_change = beat, True, time.monotonic()
            limit = self.patience_seconds if self._other_has_moved else self.start_seconds
            if time.monotonic() - last_change > limit:
                raise LorimerError(f"{self.own.key} gave up: {self.other.key} was silent for {limit:g} s")
            time.sleep(min(self.beat_seconds, 0.2))

    def _other_beat(self) -> bytes:
        try:
            return self.run.store.read(self.other / _HEARTBEAT)
        except FileNotFoundError:
            return b""

    def _beat(self) -> None:
        while True:
            self.run.store.write(self.own / _HEARTBEAT, uuid.uuid4().hex.encode())
            if self._stopped.wait(self.beat_seconds):
                return
