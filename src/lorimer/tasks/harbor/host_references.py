"""This module fills in a task's references to host variables, such as ${NAME} and ${NAME:-default}."""

import re
from collections.abc import Mapping

_WHOLE_VALUE = re.compile(r"\$\{(?P<name>\w+)(?::-(?P<default>.*))?\}")
_EMBEDDED = re.compile(r"\$\{(?P<name>\w+)(?::-(?P<default>[^{}]*))?\}")


class HostReferences:
    """A HostReferences fills in references while a task is read, and records which variables they name.

    A reference that has neither a value nor a default stays as it is written.
    """

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values
        # Each variable named so far. It is required unless every reference to it has a default.
        self.is_required: dict[str, bool] = {}

    def look_up(self, name: str, default: str | None) -> str:
        self.is_required[name] = self.is_required.get(name, False) or default is None
        fallback = f"${{{name}}}" if default is None else default
        return self._values.get(name, fallback)

    def fill_table(self, declared: Mapping[str, object]) -> dict[str, str]:
        """Fill in an `env` table of task.toml, where only a whole value can be a reference."""
        filled = {}
        for name, value in declared.items():
            match = _WHOLE_VALUE.fullmatch(str(value))
            filled[name] = self.look_up(match["name"], match["default"]) if match else str(value)
        return filled

    def fill_text(self, text: str) -> str:
        """Fill in the references anywhere in a text, such as a URL."""
        return _EMBEDDED.sub(lambda match: self.look_up(match["name"], match["default"]), text)


def find_references(declared: Mapping[str, object]) -> dict[str, tuple[str, str | None]]:
    """Return the host variable and any default, for each entry of an `env` table that is a reference."""
    matches = {name: _WHOLE_VALUE.fullmatch(str(value)) for name, value in declared.items()}
    return {name: (match["name"], match["default"]) for name, match in matches.items() if match}
