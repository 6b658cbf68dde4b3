"""This module reads a view's address, such as `#view=episodes&task=a`, and makes links to other views."""

import math
from collections.abc import Mapping
from urllib.parse import urlencode

_MAX_DIGITS = 9


class Address:
    """An Address holds the fields of the page's fragment. A field that is missing reads as ""."""

    def __init__(self, fields: Mapping[str, str]) -> None:
        self._fields = dict(fields)

    def __getitem__(self, name: str) -> str:
        return self._fields.get(name, "")

    def read_number(self, name: str) -> float | None:
        """Return None unless the field is a number. It may be half typed, like "-"."""
        try:
            number = float(self[name])
        except ValueError:
            return None
        return number if math.isfinite(number) else None

    def read_count(self, name: str) -> int:
        """Return 0 unless the field is a whole number."""
        text = self[name]
        return int(text) if text.isdecimal() and len(text) <= _MAX_DIGITS else 0

    def change(self, **changes: object) -> str:
        """Return a link to this view with some fields changed."""
        return make_link(**self._fields | changes)


def make_link(**fields: object) -> str:
    """Return the link to a view. Fields that are "" or None are left out."""
    return "#" + urlencode({name: value for name, value in fields.items() if value not in ("", None)})
