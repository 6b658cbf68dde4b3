"""What every part of a config has in common."""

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
    return list(dict.fromkeys(names))


def must_match(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII | re.DOTALL):
            raise ValueError(f"{text[:80]!r} is not {what}")
        return text

    return AfterValidator(check)


VariableName = Annotated[str, must_match(r"[A-Za-z_]\w*", "the name of an environment variable")]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and kind not in (bool, bool | None):
            raise ValueError("it cannot be true or false")
        return value


def pick_first_problem(error: ValidationError) -> tuple[str, Mapping[str, Any]]:
    """With its dotted key. A misspelt key also makes the right one missing, and is the better clue."""
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    return ".".join(part for part in first["loc"] if isinstance(part, str) and part != "[key]"), first


def explain_value(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "missing":
        return "this key is required"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{problem['msg'].replace('Input', 'it')}, not {repr(problem['input'])[:200]}"
