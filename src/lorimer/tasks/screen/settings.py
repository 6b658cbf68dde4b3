"""This module defines `[metadata.screen]` in task.toml."""

from typing import Annotated, Self

from pydantic import BaseModel, Field, StrictBool, field_validator, model_validator

from lorimer.core.wording import suggest

_Pixels = Annotated[int, Field(ge=64, le=4096)]
_Text = Annotated[str, Field(pattern=r"\S")]


class Screen(BaseModel, frozen=True):
    """A Screen is a browser if it has a `url`, and otherwise a virtual desktop."""

    url: str | None = None
    """The browser starts at this address."""
    command: _Text | None = None
    """This starts the desktop's programs, or the server behind `url`."""
    width: _Pixels = 1024
    height: _Pixels = 768
    shell: StrictBool = False
    """If true, a white-box harness offers its shell and file tools too."""
    result: _Text | None = None
    """This JavaScript expression is null while a page's episode goes on, and a number once it is over."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: object) -> object:
        if not isinstance(table, dict):
            raise ValueError("it should be a table, with a url or a command")
        for key in table:
            if key not in cls.model_fields:
                raise ValueError(f"{key} is an unknown key; {suggest(key, cls.model_fields)}")
        return table

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        if not url.startswith(("http://", "https://", "file:///")):
            raise ValueError("it should be like http://localhost:8000 or file:///site/index.html")
        return url

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if not (self.url or self.command):
            raise ValueError("it needs a url for a browser, or a command for a desktop")
        if self.result and not self.url:
            raise ValueError("result is read from a page, so it needs a url")
        return self
