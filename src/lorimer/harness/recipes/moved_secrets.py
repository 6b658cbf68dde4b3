"""Resuming a run whose stored recipe holds a secret, after its user has taken that out of the file.

Release 0.1.0 stored such recipes. They are refused now, and obeying that must not make another run.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from lorimer.core.redaction import detect_secret, flatten_setting
from lorimer.harness.recipes.recipe import Recipe


def replace_moved_secrets(stored: Recipe, new: Recipe) -> Recipe:
    """Return the stored recipe, with the new one's value in place of each value that holds a secret."""
    before = stored.model_dump()
    values = _replaced(before, new.model_dump())
    if values == before:
        return stored
    secrets = list(dict.fromkeys([*new.secrets, *stored.secrets]))
    try:
        return Recipe.model_validate(values | {"secrets": secrets})
    except ValidationError:
        return stored  # More than the secret has changed, so the comparison will refuse it.


def _replaced(stored: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for key, value in stored.items():
        if not detect_secret(flatten_setting({key: value})):
            values[key] = value
        elif key in new:
            values[key] = _replaced(value, new[key]) if isinstance(value, dict) else new[key]
    return values
