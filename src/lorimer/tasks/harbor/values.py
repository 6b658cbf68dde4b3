"""This module keeps Python from turning a task's settings into something other than what was written."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field


class WrittenFloat(float):
    """A WrittenFloat is a number that remembers its spelling, because the version 3.10 is not 3.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def format_as_written(value: object) -> object:
    """Return a number or a boolean as the text that its author wrote, and any other value unchanged."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(value) if isinstance(value, int | float) else value


def _reject_boolean(value: object) -> object:
    """Refuse a boolean in place of a number. Python would take `true` for a limit of one second."""
    if isinstance(value, bool):
        raise ValueError(f"it should be a number, not {format_as_written(value)}")
    return value


PositiveFloat = Annotated[float, Field(gt=0), BeforeValidator(_reject_boolean)]
NonNegativeFloat = Annotated[float, Field(ge=0), BeforeValidator(_reject_boolean)]
PositiveInt = Annotated[int, Field(gt=0), BeforeValidator(_reject_boolean)]
NonNegativeInt = Annotated[int, Field(ge=0), BeforeValidator(_reject_boolean)]
