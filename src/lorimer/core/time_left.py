"""An estimate of the time left, from the speeds measured so far."""

from collections import Counter
from collections.abc import Mapping

from lorimer.core.progress import Work

# What a unit costs beside a held-out episode. It stands in until that kind of work has been timed.
_RELATIVE_COST: dict[Work, float] = {
    "gate": 0.1,
    "evaluation": 1.0,
    "imitation": 2.5,
    "probe": 0.8,
    "rollout": 0.7,
    "update": 0.6,
}
# Episodes run side by side, so the first few of a phase make it look slower than it is.
_ENOUGH_TO_TIME = 100


class TimeLeft:
    def __init__(self) -> None:
        self._left: Counter[Work] = Counter()
        self._rates: dict[Work, float] = {}

    def expect(self, work: Mapping[Work, int]) -> None:
        self._left = Counter(work)

    def record(self, work: Work, units: int, seconds: float) -> None:
        self._left[work] = max(self._left[work] - units, 0)
        if units:
            # Recent phases count most, because a model says less as it learns.
            self._rates[work] = (self._rates.get(work, seconds / units) + seconds / units) / 2

    def estimate(
        self, work: Work | None = None, done: int = 0, seconds: float = 0.0, total: int = 0
    ) -> float | None:
        """The arguments describe the phase under way. None until some of the model's work has been timed."""
        rates = dict(self._rates)
        left = Counter(self._left)
        if work and left:
            left[work] = max(left[work], total)  # the phase knows its size better than the plan did
        if work and done:
            is_half_done = 2 * done >= total > 0
            is_overdue = seconds > total * rates.get(work, 0)
            if done >= _ENOUGH_TO_TIME or (is_half_done and is_overdue):
                rates[work] = seconds / done
        # The gate runs no model, so it says nothing about the rest.
        paces = [rate / _RELATIVE_COST[kind] for kind, rate in rates.items() if kind != "gate"]
        if not paces or not left:
            return None
        seconds_left = 0.0
        for kind, units in left.items():
            cost = units * rates.get(kind, min(paces) * _RELATIVE_COST[kind])
            seconds_left += max(cost - seconds, 0) if kind == work else cost
        return seconds_left
