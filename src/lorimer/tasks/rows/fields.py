"""This module reads the fields of a row, and turns their values into plain JSON values."""

import base64
import datetime
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from lorimer.core import input_limits


def get_field(row: Mapping[str, Any], name: str) -> Any:
    """Return a field's value, or None if it is missing or empty. A header may be in any letter case."""
    value = row.get(name)
    if name not in row:
        value = next((row[key] for key in row if key.lower() == name.lower()), None)
    is_blank = isinstance(value, str) and not value.strip()
    return None if is_blank else value


def convert_to_json(value: Any, depth: int = 0) -> Any:
    """Return a value as JSON can hold it, so that a row is the same before and after it is stored."""
    if value is None or isinstance(value, str | int):
        return value
    if depth > input_limits.NESTING:
        raise ValueError(f"it is nested over {input_limits.NESTING} deep")

    if isinstance(value, dict):
        return {str(key): convert_to_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        is_map = bool(value) and isinstance(value[0], tuple)  # Arrow gives a map as a list of pairs.
        if is_map:
            return convert_to_json(dict(value), depth)
        return [convert_to_json(item, depth + 1) for item in value]
    return _convert_scalar(value)


def _convert_scalar(value: Any) -> Any:
    if isinstance(value, float):
        if math.isnan(value):  # This is how pandas writes a missing value.
            return None
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Decimal):
        return f"{value:f}"  # A float would lose digits.
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return str(value)
