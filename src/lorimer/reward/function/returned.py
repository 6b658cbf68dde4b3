"""This module checks what a reward function returned, and turns it into a score's fields.

Worker processes import it, so it must import only the standard library.
"""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

_TOTAL = "reward"
_EXPLANATION = "explanation"
# Larger numbers would overflow in the trainer's statistics.
_MAX_MAGNITUDE = 1e9
_MAX_PARTS = 100
_MAX_NAME_CHARACTERS = 100
_MAX_EXPLANATION_CHARACTERS = 4000


class BadReturnValue(Exception):
    """A reward function returned something that is no score. The message begins with a verb."""


def read_returned(returned: object) -> dict[str, Any]:
    """Return the fields of a `SourceScore`. Named parts are summed, unless one of them is named "reward"."""
    if not isinstance(returned, Mapping):
        return {"value": _read_number(returned, "")}

    numbers = dict(returned)
    explanation = numbers.pop(_EXPLANATION, None) or ""
    if not isinstance(explanation, str):
        raise BadReturnValue(f"returned {reprlib.repr(explanation)} as its explanation, which is not text")
    if not 0 < len(numbers) <= _MAX_PARTS:
        raise BadReturnValue(f"returned {len(numbers)} parts, but it should return from 1 to {_MAX_PARTS}")

    parts = {}
    for name, number in numbers.items():
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _MAX_NAME_CHARACTERS):
            raise BadReturnValue(f"returned a part named {reprlib.repr(name)}, which is not a short text")
        parts[name] = _read_number(number, f" for the part {name!r}")

    value = parts.pop(_TOTAL) if _TOTAL in parts else math.fsum(parts.values())
    explanation = explanation[:_MAX_EXPLANATION_CHARACTERS].encode(errors="replace").decode()
    return {"value": value, "parts": parts, "explanation": explanation}


def _read_number(value: Any, where: str) -> float:
    """Convert anything that is one number, such as a bool, a Decimal, or a scalar of numpy or torch."""
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not abs(number) <= _MAX_MAGNITUDE:
        expected = "a finite number between -1e9 and 1e9" + ("" if where else ", or a dict of such numbers")
        raise BadReturnValue(f"returned {reprlib.repr(value)}{where}, but that should be {expected}")
    return number
