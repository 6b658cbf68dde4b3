"""A task's references to the host's variables, such as ${NAME} and ${NAME:-default}."""

import re
from collections.abc import Mapping

_WHOLE_VALUE = re.compile(r"\$\{(?P<name>\w+)(?::-(?P<default>.*))?\}")
_EMBEDDED = re.compile(r"\$\{(?P<name>\w+)(?::-(?P<default>[^{}]*))?\}")


class HostReferences:
    """Fills in references while a task is read, and notes which variables they name.

    A reference that has neither a value nor a default stays as it is written.
    """

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values
        self.is_required: dict[str, bool] = {}  # by name; a variable with a default everywhere is not

    def value_of(self, name: str, default: str | None) -> str:
        self.is_required[name] = self.is_required.get(name, False) or default is None
        return self._values.get(name, f"${{{name}}}" if default is None else default)

    def fill_table(self, declared: Mapping[str, object]) -> dict[str, str]:
        """Fill in an `env` table of task.toml, where only a whole value can be a reference."""
        filled = {}
        for name, value in declared.items():
            found = _WHOLE_VALUE.fullmatch(str(value))
            filled[name] = self.value_of(found["name"], found["default"]) if found else str(value)
        return filled

    def fill_text(self, text: str) -> str:
        return _EMBEDDED.sub(lambda found: self.value_of(found["name"], found["default"]), text)


def references_in(declared: Mapping[str, object]) -> dict[str, tuple[str, str | None]]:
    """Return the host's variable and any default, for each entry of an `env` table that is a reference."""
    found = {name: _WHOLE_VALUE.fullmatch(str(value)) for name, value in declared.items()}
    return {name: (one["name"], one["default"]) for name, one in found.items() if one}
