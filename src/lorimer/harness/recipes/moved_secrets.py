"""This module lets a run resume after its user has taken a secret out of a recipe file.

Release 0.1.0 stored recipes that held secrets. Such recipes are refused now, and a user who obeys that
refusal must not be told that the recipe has changed.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from lorimer.core.redaction import detect_secret, flatten_setting
from lorimer.harness.recipes.recipe import Recipe


def replace_moved_secrets(stored: Recipe, new: Recipe) -> Recipe:
    """Return the stored recipe, with the new one's value in place of each value that holds a secret."""
    stored_values = stored.model_dump()
    values = _replace_secret_values(stored_values, new.model_dump())
    if values == stored_values:
        return stored
    secrets = list(dict.fromkeys([*new.secrets, *stored.secrets]))
    try:
        return Recipe.model_validate(values | {"secrets": secrets})
    except ValidationError:
        return stored  # More than the secret has changed, so the comparison will refuse it.


def _replace_secret_values(stored: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Replace secrets in nested tables. A key that holds a secret is dropped if `new` lacks it."""
    values = {}
    for key, value in stored.items():
        if not detect_secret(flatten_setting({key: value})):
            values[key] = value
        elif key in new:
            values[key] = _replace_secret_values(value, new[key]) if isinstance(value, dict) else new[key]
    return values
