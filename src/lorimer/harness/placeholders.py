"""This module holds what recipe files and files of levels share: ${placeholders}, and strict tables."""

import re
from collections.abc import Mapping, Sequence

from pydantic import AfterValidator, BaseModel, ConfigDict

_PLACEHOLDER = re.compile(r"\$\{(\w+)\}")


class StrictTable(BaseModel):
    """This is the base of a table in a user's TOML file. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


def fill_placeholders(text: str, variables: Mapping[str, object]) -> str:
    """Replace each ${NAME} with its variable. Any other `${...}` stays, because the text may be a script."""
    return _PLACEHOLDER.sub(lambda match: str(variables.get(match[1], match[0])), text)


def check_placeholders(text: str, allowed: Sequence[str], needs_one_of: Sequence[str] = ()) -> str:
    """Return the text, or raise ValueError if it has an unknown placeholder or none of the needed ones."""
    used = _PLACEHOLDER.findall(text)
    for name in used:
        if name not in allowed:
            raise ValueError(f"unknown variable {name}; choose from {', '.join(allowed)}")
    if needs_one_of and set(used).isdisjoint(needs_one_of):
        alternatives = " or ".join(f"${{{name}}}" for name in needs_one_of)
        raise ValueError(f"it must hold {alternatives}")
    return text


def allow_placeholders(allowed: Sequence[str], needs_one_of: Sequence[str] = ()) -> AfterValidator:
    """Return a pydantic validator that runs `check_placeholders` on a field."""
    return AfterValidator(lambda text: check_placeholders(text, allowed, needs_one_of))
