"""What recipe files and files of levels have in common: ${placeholders}."""

import re
from collections.abc import Mapping, Sequence

from pydantic import AfterValidator, BaseModel, ConfigDict

_PLACEHOLDER = re.compile(r"\$\{(\w+)\}")


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


def with_variables(known: Sequence[str], needs_one_of: Sequence[str] = ()) -> AfterValidator:
    return AfterValidator(lambda text: check_variables(text, known, needs_one_of))


def check_variables(text: str, known: Sequence[str], needs_one_of: Sequence[str] = ()) -> str:
    used = _PLACEHOLDER.findall(text)
    if unknown := [name for name in used if name not in known]:
        raise ValueError(f"unknown variable {unknown[0]}; choose from {', '.join(known)}")
    if needs_one_of and not set(used) & set(needs_one_of):
        raise ValueError(f"it must hold {' or '.join(f'${{{name}}}' for name in needs_one_of)}")
    return text


def fill_placeholders(text: str, variables: Mapping[str, object]) -> str:
    """Any other `${...}` stays, because a file may be a script."""
    return _PLACEHOLDER.sub(lambda found: str(variables.get(found[1], found[0])), text)
