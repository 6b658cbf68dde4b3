"""This package defines the data that passes between stages.

These records are stored, so their field names are part of the run's format. Start reading at episodes.py.
"""

from typing import ClassVar

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A Record is immutable data that can be written as JSON."""

    model_config = ConfigDict(frozen=True)


class Document(Record):
    """A Document is a record that is stored as its own file, so it carries the version of its format."""

    FORMAT: ClassVar[int] = 1
    HAS_CHECKSUM: ClassVar[bool] = True
    format: int = FORMAT
