"""This module checks a cron schedule, and accepts only what Kubeflow and Argo read in the same way."""

import re

from croniter import CroniterBadDateError, CroniterError, croniter

from lorimer.core.errors import InputError

# Each field's name and range, for messages.
_FIELDS = (
    ("minute", "0 to 59"),
    ("hour", "0 to 23"),
    ("day of the month", "1 to 31"),
    ("month", "1 to 12"),
    ("day of the week", "0 to 6"),
)
_SHORTHANDS = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}
# This is a *, a value or a range, with an optional step. croniter also knows L, W, # and others, which the
# orchestrators do not.
_VALUE = r"(\d{1,9}|[a-z]{3})"
_PORTABLE_ITEM = re.compile(rf"(?:\*|{_VALUE}(?:-{_VALUE})?)(?:/[1-9]\d{{0,8}})?", re.ASCII)


def parse_cron(text: str) -> str:
    """Return a schedule as the usual five fields, or raise InputError. Its times are in UTC."""
    fields = _SHORTHANDS.get(text.strip(), text).lower().split()
    if len(fields) != len(_FIELDS):
        raise InputError(f"--cron {text!r}: write minute, hour, day, month and weekday, like '0 2 * * sat'")

    for position, (name, valid_range) in enumerate(_FIELDS):
        for item in fields[position].split(","):
            if not _is_portable(item, position):
                raise InputError(f"--cron {text!r}: {item!r} is no {name}, which runs from {valid_range}")

    _, _, days, _, weekdays = fields
    are_both_restricted = days != "*" and weekdays != "*"
    if are_both_restricted and "*" in days + weekdays:
        raise InputError(
            f"--cron {text!r}: Kubeflow and Argo read that mix of days and weekdays differently; "
            "make one of them *"
        )

    schedule = " ".join(fields)
    if weekdays == "*" and not _ever_fires(schedule):
        raise InputError(f"--cron {text!r}: there is no such date, so it would never fire")
    return schedule


def _is_portable(item: str, position: int) -> bool:
    """Tell whether both orchestrators accept one of the comma-separated items of a field."""
    match = _PORTABLE_ITEM.fullmatch(item)
    if match is None:
        return False

    bounds = []
    for value in filter(None, match.groups()):
        fields = ["*"] * len(_FIELDS)
        fields[position] = value
        try:
            expanded, _ = croniter.expand(" ".join(fields))
        except CroniterError:
            return False
        bound = int(expanded[position][0])
        if value.isdecimal() and int(value) != bound:
            return False  # croniter reads the weekday 7 as 0, but the orchestrators refuse it
        bounds.append(bound)

    return bounds == sorted(bounds)  # only croniter lets a range wrap around


def _ever_fires(schedule: str) -> bool:
    try:
        croniter(schedule).get_next()
    except CroniterBadDateError:
        return False
    return True
