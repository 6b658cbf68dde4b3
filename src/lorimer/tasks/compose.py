"""A task's compose file: the services that run beside `main`."""

import graphlib
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorimer.errors import TaskError, first_line
from lorimer.tasks.folders import is_inside, real_path
from lorimer.tasks.yaml_file import read_yaml

COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
_WITHOUT_EFFECT = {"expose", "ports", "pull_policy", "restart", "stdin_open", "tty", "labels"}
_OF_MAIN = {"depends_on", "environment", "working_dir"}
_OF_A_SIDECAR = _OF_MAIN | {"image", "build", "command", "entrypoint", "healthcheck", "container_name"}
_HARBORS_OWN: dict[str, tuple[object, ...]] = {
    "build": (".", {"context": "."}, {"context": ".", "dockerfile": "Dockerfile"}),
    "command": ("sleep infinity", ["sleep", "infinity"], ["sh", "-c", "sleep infinity"]),
}
_VARIABLE = re.compile(
    r"\$(?:\$|(?P<bare>[A-Za-z_]\w*)|\{(?P<braced>\w++)(?::?-(?P<default>[^}]*)|[^}]*)\}|\{\w[^}]*\Z)"
)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Sidecar:
    """It has an `image`, or else a `dockerfile` and its `context`. `probe` succeeds once it is ready."""

    name: str
    other_name: str | None
    image: str | None
    context: Path
    dockerfile: Path
    entrypoint: list[str] | None
    command: list[str] | None
    env: dict[str, str]
    workdir: str | None
    probe: list[str] | None
    start_seconds: float


@dataclass(frozen=True)
class Compose:
    """Sidecars are in the order in which they start."""

    sidecars: tuple[Sidecar, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    workdir: str | None = None
    unmet_needs: tuple[str, ...] = ()


def read_compose(environment: Path) -> Compose:
    file = next((environment / name for name in COMPOSE_FILES if (environment / name).is_file()), None)
    if file is None:
        return Compose()
    try:
        document = read_yaml(file)
    except ValueError as error:
        raise TaskError(str(error)) from error
    try:
        declared = _filled_in(document.get("services") or {})
        services: dict[str, dict[str, Any]] = {"main": {}}
        services |= {str(name): dict(one or {}) for name, one in declared.items()}
        order = graphlib.TopologicalSorter(
            {name: one.get("depends_on", ()) for name, one in services.items()}
        )
        sidecars = [
            _sidecar(name, services[name], environment) for name in order.static_order() if name != "main"
        ]
        needs = [
            f"{need} for the service {name}"
            for name, one in services.items()
            for need in _needs(name, one, services)
        ]
        needs += [f"include in {file.name}"] if "include" in document else []
        main = services["main"]
        return Compose(tuple(sidecars), _env(main), _text(main.get("working_dir")), tuple(needs))
    except KeyError as error:
        raise TaskError(f"{file.name}: a service depends on {error}, which is not one") from error
    except (RecursionError, OverflowError, ValueError, TypeError, AttributeError) as error:
        raise TaskError(f"{file.name} cannot be read: {first_line(error)}") from error


def host_names(sidecars: Sequence[Sidecar]) -> list[str]:
    """All the services share one network, so each name is the loopback's."""
    names = [name for one in sidecars for name in (one.name, one.other_name) if name]
    return list(dict.fromkeys([*names, "main"])) if names else []


def _filled_in(value: Any) -> Any:
    """As Compose fills in variables, on a host that has none."""

    def default_of(found: re.Match[str]) -> str:
        name = found["bare"] or found["braced"]
        if name and found["default"] is None and name != "CONTEXT_DIR":
            raise TaskError(f"the compose file asks for the host's variable {name}")
        return (
            found[0].replace("$$", "$")
            if not name
            else "."
            if name == "CONTEXT_DIR"
            else str(found["default"])
        )

    if isinstance(value, dict):
        return {key: _filled_in(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_filled_in, value))
    return _VARIABLE.sub(default_of, value) if isinstance(value, str) else value


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _needs(name: str, service: dict[str, Any], services: dict[str, dict[str, Any]]) -> Iterator[str]:
    usual = {key for key, forms in _HARBORS_OWN.items() if service.get(key) in forms}
    yield from sorted(
        service.keys() - _WITHOUT_EFFECT - (_OF_MAIN | usual if name == "main" else _OF_A_SIDECAR)
    )
    if isinstance(build := service.get("build"), dict):
        yield from (f"build.{key}" for key in sorted(build.keys() - {"context", "dockerfile"}))
    earlier = service.get("depends_on", ())
    if "main" in earlier:
        yield "a start after main"
    for other, wanted in earlier.items() if isinstance(earlier, dict) else ():
        condition = (wanted or {}).get("condition")
        if condition == "service_completed_successfully":
            yield condition
        if condition == "service_healthy" and "test" not in services[other].get("healthcheck", ()):
            yield f"the HEALTHCHECK of {other}'s image, in place of one in the compose file,"


def _sidecar(name: str, service: dict[str, Any], environment: Path) -> Sidecar:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name):
        raise ValueError(f"{name!r} is not a name for a service")
    build = service.get("build") or {}
    build = {"context": build} if isinstance(build, str) else build
    context = real_path(environment / build.get("context", "."))
    dockerfile = real_path(context / build.get("dockerfile", "Dockerfile"))
    if not all(is_inside(path, environment) for path in (context, dockerfile)):
        raise ValueError(f"the service {name} is built outside environment/")
    if not (dockerfile.is_file() if build else service.get("image")):
        raise ValueError(f"the service {name} has neither an image nor a Dockerfile")
    health = service.get("healthcheck") or {}
    waits = (int(health.get("retries", 3)) + 1) * _seconds(health.get("interval", "30s"))
    return Sidecar(
        name,
        _text(service.get("container_name")),
        None if build else str(service["image"]),
        context,
        dockerfile,
        _words(service.get("entrypoint")),
        _words(service.get("command")),
        _env(service),
        _text(service.get("working_dir")),
        None if health.get("disable") else _probe(health.get("test")),
        _seconds(health.get("start_period", "0s")) + waits,
    )


def _env(service: dict[str, Any]) -> dict[str, str]:
    declared = service.get("environment") or {}
    if not isinstance(declared, dict):
        pairs = (str(line).partition("=") for line in declared)
        declared = {name: value if equals else None for name, equals, value in pairs}
    if passed_on := [name for name, value in declared.items() if value is None]:
        raise TaskError(f"the compose file asks for the host's variable {passed_on[0]}")
    return {
        str(name): str(one).lower() if isinstance(one, bool) else str(one) for name, one in declared.items()
    }


def _words(value: Any) -> list[str] | None:
    if value is None:
        return None
    return [str(word) for word in (shlex.split(value) if isinstance(value, str) else value)]


def _probe(test: Any) -> list[str] | None:
    kind, *words = _words(["CMD-SHELL", test] if isinstance(test, str) else test) or ["NONE"]
    return {"CMD": words, "CMD-SHELL": ["/bin/sh", "-c", *words]}.get(kind)


def _seconds(duration: object) -> float:
    return sum(
        float(amount) * _SECONDS[unit]
        for amount, unit in re.findall(r"(?<![\d.])([\d.]+)(ms|s|m|h)", str(duration))
    )
