"""What an episode may spend. Harnesses do not honour step limits alike, so the gateway counts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from lorimer.inference.settings import EpisodeConfig


@dataclass(frozen=True)
class Budget:
    """`tokens` are sampled ones. None is no limit."""

    calls: int | None = None
    tokens: int | None = None
    seconds: float | None = None

    @classmethod
    def of(cls, limits: EpisodeConfig) -> "Budget":
        return cls(limits.max_calls, limits.max_tokens, limits.max_seconds)


class BudgetSpent(Exception):
    """That is the policy's doing, so it is scored. The message is the episode's ending."""


class Meter:
    """The clock starts at the first call. It stands still while the engine works, which depends on load."""

    def __init__(self, budget: Budget) -> None:
        self.calls = 0
        self.tokens = 0
        self.waited_seconds = 0.0
        self._budget = budget
        self._waiting = 0
        self._seconds = self._waiting_since = 0.0
        self._running_since: float | None = None

    @property
    def is_waiting(self) -> bool:
        return self._waiting > 0

    @property
    def is_out_of_time(self) -> bool:
        return self._budget.seconds is not None and self._elapsed() >= self._budget.seconds

    def admit(self, wanted_tokens: int) -> int:
        """Count one call, and say how many tokens it may sample."""
        budget = self._budget
        if budget.calls is not None and self.calls >= budget.calls:
            raise BudgetSpent("out of calls")
        if budget.tokens is not None and self.tokens >= budget.tokens:
            raise BudgetSpent("out of tokens")
        if self.is_out_of_time:
            raise BudgetSpent("out of time")
        self.calls += 1
        return wanted_tokens if budget.tokens is None else min(wanted_tokens, budget.tokens - self.tokens)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._seconds, self._running_since = self._elapsed(), None
        if not self._waiting:
            self._waiting_since = monotonic()
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1
            if not self._waiting:
                self._running_since = monotonic()
                self.waited_seconds += self._running_since - self._waiting_since

    def _elapsed(self) -> float:
        return self._seconds + (0 if self._running_since is None else monotonic() - self._running_since)
