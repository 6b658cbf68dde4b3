"""What every part of a config has in common."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from lorimer.core import input_limits

Count = Annotated[int, Field(gt=0, le=input_limits.COUNT)]
CountOrZero = Annotated[int, Field(ge=0, le=input_limits.COUNT)]
AtOnce = Annotated[int, Field(gt=0, le=input_limits.AT_ONCE)]
Tokens = Annotated[int, Field(gt=0, le=input_limits.TOKENS)]


def distinct(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))


def like(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII | re.DOTALL):
            raise ValueError(f"{text[:80]!r} is not {what}")
        return text

    return AfterValidator(check)


VariableName = Annotated[str, like(r"[A-Za-z_]\w*", "the name of an environment variable")]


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
