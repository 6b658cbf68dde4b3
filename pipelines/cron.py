"""Schedules that both engines read alike."""

import re
from calendar import monthrange

from lorimer.core.errors import InputError

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_DAYS = "sun mon tue wed thu fri sat".split()  # noqa: SIM905
_FIELDS: list[tuple[str, int, int, list[str]]] = [
    ("minute", 0, 59, []),
    ("hour", 0, 23, []),
    ("day of the month", 1, 31, []),
    ("month", 1, 12, _MONTHS),
    ("day of the week", 0, 6, _DAYS),
]
_SHORTHANDS = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}
_LEAP_YEAR = 2028
_MOST_DIGITS = 9
_RANGE = re.compile(r"(?:\*|(\w+)(?:-(\w+))?)(?:/[1-9]\d*)?", re.ASCII)


def parse_cron(text: str) -> str:
    """The usual five fields, in UTC."""
    words = _SHORTHANDS.get(text.strip(), text).lower().split()
    if len(words) != len(_FIELDS):
        raise InputError(f"--cron {text!r}: write minute, hour, day, month and weekday, like '0 2 * * sat'")
    for word, (name, least, most, names) in zip(words, _FIELDS, strict=True):
        for part in word.split(","):
            found = _RANGE.fullmatch(part)
            ends = [_number(end, least, names) for end in found.groups() if end] if found else [-1]
            if ends != sorted(ends) or not all(least <= end <= most for end in ends):
                raise InputError(f"--cron {text!r}: {part!r} is no {name}, which runs from {least} to {most}")
    if "*" not in (words[2], words[4]) and "*" in words[2] + words[4]:
        raise InputError(
            f"--cron {text!r}: the engines read that mix of days and weekdays differently; make one of them *"
        )
    days, months = ([_number(one, 1, _MONTHS) for one in word.split(",")] for word in words[2:4])
    if (
        words[4] == "*"
        and min(*days, *months) > 0
        and min(days) > max(monthrange(_LEAP_YEAR, one)[1] for one in months)
    ):
        raise InputError(f"--cron {text!r}: there is no such date, so it would never fire")
    return " ".join(words)


def _number(word: str, least: int, names: list[str]) -> int:
    if word in names:
        return least + names.index(word)
    return int(word) if word.isdecimal() and len(word) <= _MOST_DIGITS else -1
