"""Pydantic's errors, in words for someone who wrote a TOML file."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError


def first_problem(error: ValidationError) -> tuple[str, Mapping[str, Any]]:
    """With its dotted key. A misspelt key also makes the right one missing, and is the better clue."""
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    return ".".join(part for part in first["loc"] if isinstance(part, str) and part != "[key]"), first


def explain_value(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "missing":
        return "this key is required"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{problem['msg'].replace('Input', 'it')}, not {repr(problem['input'])[:200]}"
