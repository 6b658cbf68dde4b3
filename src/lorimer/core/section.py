"""This module holds the base class and the field types of the config's sections, and words their errors."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from lorimer.core import input_limits

Count = Annotated[int, Field(gt=0, le=input_limits.COUNT)]
CountOrZero = Annotated[int, Field(ge=0, le=input_limits.COUNT)]
Concurrency = Annotated[int, Field(gt=0, le=input_limits.CONCURRENCY)]
TokenCount = Annotated[int, Field(gt=0, le=input_limits.TOKENS)]


def deduplicate(names: list[str]) -> list[str]:
    """Return the names in order, without repeats."""
    return list(dict.fromkeys(names))


def must_match(pattern: str, description: str) -> AfterValidator:
    """Return a validator that refuses text which does not match, saying "... is not DESCRIPTION"."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII | re.DOTALL):
            raise ValueError(f"{text[:80]!r} is not {description}")
        return text

    return AfterValidator(check)


VariableName = Annotated[str, must_match(r"[A-Za-z_]\w*", "the name of an environment variable")]


class Section(BaseModel):
    # This is the base of every table in the config. Field docstrings become the configuration reference.
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_misplaced_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse true and false for any field but a boolean one. Pydantic would read them as 1 and 0."""
        field_type = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and field_type not in (bool, bool | None):
            raise ValueError("it cannot be true or false")
        return value


def pick_first_problem(error: ValidationError) -> tuple[str, Mapping[str, Any]]:
    """Return the most useful of pydantic's problems, with its dotted key.

    A misspelt key also makes the right one missing. The unknown key is the better clue, so it comes first.
    """
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    key = ".".join(part for part in first["loc"] if isinstance(part, str) and part != "[key]")
    return key, first


def explain_value(problem: Mapping[str, Any]) -> str:
    """Describe one of pydantic's problems for someone who wrote a TOML file."""
    if problem["type"] == "missing":
        return "this key is required"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{problem['msg'].replace('Input', 'it')}, not {repr(problem['input'])[:200]}"
