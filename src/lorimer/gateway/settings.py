"""How a config names a model behind a chat API."""

import re
from typing import Literal, Self

from pydantic import (
    model_validator,
)

from lorimer.core.section import (
    Section,
    Tokens,
)


class EndpointConfig(Section):
    url: str = ""
    """Like `http://host:8000/v1`."""
    model: str = ""
    """Its name there."""
    api: Literal["openai", "anthropic"] = "openai"
    """`"openai"` for Chat Completions, or `"anthropic"` for Messages."""
    api_key_env: str | None = None
    """The environment variable that holds its key."""
    max_tokens: Tokens = 4096
    """Its longest reply, hidden reasoning included."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if bool(self.url) != bool(self.model):
            raise ValueError("an endpoint needs both url and model")
        if self.url and not re.match(r"https?://\w|https?://\[", self.url):
            raise ValueError("url should be like http://host:8000/v1")
        if re.match(r"https?://[^/]*@", self.url):
            raise ValueError("url is stored with the run, so it cannot hold a password; use api_key_env")
        if self.api_key_env and not re.fullmatch(r"[A-Za-z_]\w*", self.api_key_env):
            raise ValueError("api_key_env is the name of an environment variable, never the key itself")
        return self
