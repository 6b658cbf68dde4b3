"""Values in a task's settings that Python would turn into something other than what their author wrote."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field


class WrittenFloat(float):
    """A number that remembers its spelling, because the version 3.10 is not 3.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def as_written(value: object) -> object:
    """Return a number, true or false as the text that its author wrote, and any other value as it is."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(value) if isinstance(value, int | float) else value


def _not_a_switch(value: object) -> object:
    """To Python, true is the number 1, and so would be a limit of one second."""
    if isinstance(value, bool):
        raise ValueError(f"it should be a number, not {as_written(value)}")
    return value


PositiveFloat = Annotated[float, Field(gt=0), BeforeValidator(_not_a_switch)]
NonNegativeFloat = Annotated[float, Field(ge=0), BeforeValidator(_not_a_switch)]
PositiveInt = Annotated[int, Field(gt=0), BeforeValidator(_not_a_switch)]
NonNegativeInt = Annotated[int, Field(ge=0), BeforeValidator(_not_a_switch)]
