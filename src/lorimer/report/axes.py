"""This module chooses round numbers for the ends of an axis, whatever the scale of a reward."""

import math
from collections.abc import Collection

GRID_STEPS = 4
_ROUND_FACTORS = (1, 2, 2.5, 5, 10)
# Scores between 0 and 1 get that whole range, unless all of them would lie in the lowest quarter of it.
_MIN_SHARE_OF_UNIT_RANGE = 0.25


def round_up(size: float) -> float:
    """Return the smallest round number, such as 0.25 or 500, that is at least this positive size."""
    power = 10.0 ** math.floor(math.log10(size))
    return next(factor * power for factor in _ROUND_FACTORS if factor * power >= size * (1 - 1e-9))


def find_axis(values: Collection[float]) -> tuple[float, float]:
    """Return the ends of an axis that holds the values, and whose grid lines fall on round numbers."""
    lowest = min(values, default=0.0)
    highest = max(values, default=0.0)
    if math.isclose(lowest, highest):  # The means of a constant differ by rounding, which must not show.
        lowest = min(lowest, 0.0)
        highest = max(highest, 0.0)
    suits_unit_range = highest == 0 or _MIN_SHARE_OF_UNIT_RANGE <= highest <= 1
    if lowest >= 0 and suits_unit_range:
        return 0.0, 1.0

    step = round_up((highest - lowest) / GRID_STEPS)
    while (math.floor(lowest / step) + GRID_STEPS) * step < highest:
        step = round_up(step * 1.1)
    start = math.floor(lowest / step) * step
    return start, start + GRID_STEPS * step
