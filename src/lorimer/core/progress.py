"""How stages tell the user what they are doing."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

# What is counted: tasks through the gate, demonstrations, or episodes played or learnt from.
WorkKind = Literal["gate", "evaluation", "imitation", "probe", "rollout", "update"]


class Progress:
    """Says nothing. The command line has one that does."""

    def expect(self, work: Mapping[WorkKind, int]) -> None:
        """All that is left to do, for an estimate of the time."""

    def say(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass

    @contextmanager
    def phase(self, label: str, work: WorkKind, total: int) -> Iterator[Callable[[], None]]:
        """Yields a function to call for each unit done."""
        yield lambda: None
