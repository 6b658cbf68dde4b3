"""This module defines the config's [rows] section."""

from typing import Annotated

from pydantic import Field

from lorimer.core.section import Section, must_match


class RowsConfig(Section):
    """These settings apply when `tasks` names a file of [rows](tasks.md#rows)."""

    prompt_field: str = Field(default="prompt", min_length=1)
    """This field of a row holds what the agent is asked."""
    shared_files: str | None = Field(default=None, min_length=1)
    """Each episode gets [its own copy](tasks.md#shared-files) of this file, or of this folder's contents, in
    its working folder. It may be on this machine, in S3 or in git."""
    image: Annotated[str, must_match(r"\w[\w./:@-]*", "an image's name")] = "python:3.12-slim-bookworm"
    """A pod or a container starts from this image. Under bubblewrap, this machine's programs stand in."""
