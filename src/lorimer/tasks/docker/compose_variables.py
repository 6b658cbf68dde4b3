"""This module fills in the variables of a compose file, as Compose does when Harbor starts it."""

import re
from collections.abc import Mapping
from typing import Any

from lorimer.core.errors import TaskError
from lorimer.tasks.harbor.host_references import HostReferences

# These stand for the task's own image, and for the host's side of a folder under /logs.
MAIN_IMAGE = "harbor-main-image"
HOST_LOGS = "/harbor-logs"
_SET_BY_HARBOR = {
    "CONTEXT_DIR": ".",
    "MAIN_IMAGE_NAME": MAIN_IMAGE,
    "PREBUILT_IMAGE_NAME": MAIN_IMAGE,
    "CPUS": "1",
    "MEMORY": "1024M",
    "TEST_DIR": "/tests",
    "HOST_VERIFIER_LOGS_PATH": HOST_LOGS,
    "HOST_AGENT_LOGS_PATH": HOST_LOGS,
    "HOST_ARTIFACTS_PATH": HOST_LOGS,
    "ENV_VERIFIER_LOGS_PATH": "/logs/verifier",
    "ENV_AGENT_LOGS_PATH": "/logs/agent",
    "ENV_ARTIFACTS_PATH": "/logs/artifacts",
}
_VARIABLE = re.compile(
    r"\$(?:\$|(?P<bare>[A-Za-z_]\w*)"
    r"|\{(?P<braced>\w++)(?:(?P<operator>:?[-?])(?P<text>[^${}]*+))?\}"
    r"|(?P<other>\{))"
)


class ComposeVariables:
    """ComposeVariables looks up a name among Harbor's own variables, then the task's, then the host's."""

    def __init__(self, task_env: Mapping[str, object], host: HostReferences) -> None:
        self._task_env = task_env
        self._host = host
        self.host_lookups: set[str] = set()  # The names that neither Harbor nor the task sets.

    def fill_service(self, service: dict[str, Any]) -> dict[str, Any]:
        """Return the service with its variables filled in, and its `environment` as a table of strings."""
        filled: dict[str, Any] = self._fill({key: value for key, value in service.items() if key != "build"})
        if "build" in service:
            filled["build"] = self._fill_build(service["build"])
        filled["environment"] = {
            name: self._look_up(name, None) if value is None else value
            for name, value in parse_variables(filled.get("environment")).items()
        }
        return filled

    def _fill_build(self, build: object) -> object:
        """Fill in a `build` section without the host's values, because the image would store them."""
        empty_host = HostReferences({})
        filled = ComposeVariables(self._task_env, empty_host)._fill(build)
        self.host_lookups.update(empty_host.is_required)
        for name, is_required in empty_host.is_required.items():
            if is_required:
                raise TaskError(f"the compose file asks for the host's variable {name} in a build")
        return filled

    def _fill(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._fill(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self._fill, value))
        return _VARIABLE.sub(self._substitute, value) if isinstance(value, str) else value

    def _substitute(self, match: re.Match[str]) -> str:
        if match["other"]:
            written = match.string[match.start() :][:80]
            raise ValueError(f"of ${{NAME}}'s forms only a plain default or error is read, and not {written}")
        name = match["bare"] or match["braced"]
        if not name:
            return "$"  # The match is `$$`.

        default = match["text"] if match["operator"] in ("-", ":-") else None
        value = self._look_up(name, default)
        return match["text"] if match["operator"] == ":-" and not value else value

    def _look_up(self, name: str, default: str | None) -> str:
        if name in _SET_BY_HARBOR:
            return _SET_BY_HARBOR[name]
        if name in self._task_env:
            return self._host.fill_table({name: self._task_env[name]})[name]
        self.host_lookups.add(name)
        return self._host.look_up(name, default)


def parse_variables(declared: Any) -> dict[str, str | None]:
    """Read a table of variables, or a list of NAME=value. A name with no value gets None."""
    if not isinstance(declared, dict):
        assignments = (str(line).partition("=") for line in declared or ())
        return {name: value if equals else None for name, equals, value in assignments}
    return {str(name): _format_value(value) for name, value in declared.items()}


def _format_value(value: object) -> str | None:
    if value is None:
        return None
    return str(value).lower() if isinstance(value, bool) else str(value)
