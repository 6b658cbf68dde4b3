"""This module defines how stages tell the user what they are doing."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

# The unit is a task for "gate", a demonstration for "imitation", and an episode for the others.
WorkKind = Literal["gate", "evaluation", "imitation", "probe", "rollout", "update"]


class Progress:
    """A Progress receives a run's messages. This base class discards them; LiveProgress prints them."""

    def expect(self, work: Mapping[WorkKind, int]) -> None:
        """Declare how many units of each kind of work are left, for an estimate of the time."""

    def say(self, message: str) -> None:
        """Report normal progress."""

    def warn(self, message: str) -> None:
        """Report a problem that does not stop the run."""

    @contextmanager
    def phase(self, label: str, work: WorkKind, total: int) -> Iterator[Callable[[], None]]:
        """Track `total` units of work. Yield a function to call each time that one is done."""
        yield lambda: None
