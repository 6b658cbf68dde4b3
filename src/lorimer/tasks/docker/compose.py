"""This module reads a task's compose file: the sidecar services, and what it changes about `main`.

`main` is Harbor's name for the service in which the agent works.
"""

import graphlib
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorimer.core import input_limits
from lorimer.core.errors import InputError, TaskError, first_line
from lorimer.core.text import decode, read_bytes, read_text
from lorimer.tasks.docker.compose_variables import MAIN_IMAGE, ComposeVariables, parse_variables
from lorimer.tasks.docker.compose_volumes import (
    Mount,
    build_copy_lines,
    find_shared_volumes,
    iter_unsupported_mounts,
    read_mounts,
)
from lorimer.tasks.docker.syntax import iter_instructions, split_flags, split_listed_words
from lorimer.tasks.docker.wildcards import compile_name_pattern
from lorimer.tasks.docker.yaml_file import ComposeLoader, is_true, read_yaml
from lorimer.tasks.files.listing import is_inside, resolve_links
from lorimer.tasks.harbor.host_references import HostReferences

Service = dict[str, Any]

# Harbor reads only the first of these.
COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
_IGNORED_KEYS = {
    *("expose", "ports", "pull_policy", "restart", "stdin_open", "tty", "labels", "logging", "init"),
    *("platform", "stop_grace_period", "stop_signal", "deploy", "cpus", "mem_limit", "mem_reservation"),
}
_SERVICE_KEYS = {
    *("depends_on", "environment", "working_dir", "command", "entrypoint", "volumes"),
    *("container_name", "hostname", "networks"),
}
_SIDECAR_ONLY_KEYS = {"image", "build", "healthcheck", "user"}
_BUILD_KEYS = {"context", "dockerfile", "args"}
_HEALTHCHECK_KEYS = {"test", "interval", "timeout", "retries", "start_period", "start_interval", "disable"}
# With these values, a key only asks for what the service would get anyway.
_MAIN_DEFAULTS: dict[str, tuple[object, ...]] = {
    "build": (
        ".",
        {"context": "."},
        {"context": ".", "dockerfile": "Dockerfile"},
        {"dockerfile": "Dockerfile"},
    ),
    "image": (MAIN_IMAGE,),
    "network_mode": ("bridge", "none"),
}
_SIDECAR_DEFAULTS: dict[str, tuple[object, ...]] = {"network_mode": ("service:main",)}
_IDLE_COMMAND = re.compile(r"((/bin/)?(ba)?sh -c )?(sleep infinity|tail -f /dev/null)")
# Configs and secrets have no effect until a service names one, which is refused there.
_TOP_KEY = re.compile(r"services|networks|volumes|version|name|configs|secrets|x-.*")
_SECONDS_PER_UNIT = {"us": 1e-6, "ms": 0.001, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Sidecar:
    """A Sidecar is a service that runs beside the agent's container, such as a database."""

    name: str
    aliases: tuple[str, ...]
    image: str | None
    """None means that the image is built from `dockerfile` in `context`."""
    context: Path
    dockerfile: Path
    build_arguments: dict[str, str]
    extra_lines: str
    """Dockerfile lines to apply over its image. Their context is the compose file's folder."""
    entrypoint: list[str] | None
    command: list[str] | None
    env: dict[str, str]
    workdir: str | None
    probe: list[str] | None
    """The healthcheck's command, which succeeds once the service is ready."""
    start_seconds: float
    """How long the healthcheck may take to succeed."""
    runs_once: bool
    """Whether the next service waits for this one to exit."""


@dataclass(frozen=True)
class Compose:
    """A Compose holds what a task's compose file declares. The fields after `volumes` apply to `main`."""

    sidecars: tuple[Sidecar, ...] = ()
    """The sidecars, in the order in which they start."""
    unmet_needs: tuple[str, ...] = ()
    """A description of each thing that the file asks for and no sandbox provides."""
    volumes: tuple[Mount, ...] = ()
    """The named volumes that several services share."""
    env: dict[str, str] = field(default_factory=dict)
    workdir: str | None = None
    aliases: tuple[str, ...] = ()
    extra_lines: str = ""
    """Dockerfile lines that copy in the task's files that `main` mounts."""
    entrypoint: list[str] | None = None
    command: list[str] | None = None
    """This is also None for a command that would only wait, such as `sleep infinity`."""
    is_offline: bool = False

    @property
    def host_names(self) -> list[str]:
        """Return the services' host names. They share one network, so each name means the loopback."""
        if not self.sidecars:
            return []
        names = [name for sidecar in self.sidecars for name in (sidecar.name, *sidecar.aliases)]
        return list(dict.fromkeys([*names, "main", *self.aliases]))


def read_compose(context: Path, variables: ComposeVariables | None = None) -> Compose:
    """Read the compose file in a build context. Return an empty `Compose` if there is none.

    A file that the Dockerfile copies into the image may be a fixture, which the agent is to work on.
    """
    file = next((context / name for name in COMPOSE_FILES if (context / name).is_file()), None)
    if file is None:
        return Compose()

    may_be_fixture = file.name != COMPOSE_FILES[0] and _is_copied_into_image(file)
    try:
        document = read_yaml(file, ComposeLoader)
    except (ValueError, InputError) as error:
        if may_be_fixture:  # Fixing it may be the task.
            return Compose()
        raise TaskError(str(error)) from error

    try:
        services = document.get("services") or {}
        if may_be_fixture and "main" not in services:
            return Compose()
        return _parse_compose(document, context, variables or ComposeVariables({}, HostReferences({})))
    except KeyError as error:
        raise TaskError(f"{file.name}: a service depends on {error}, which is not one") from error
    except (RecursionError, OverflowError, ValueError, TypeError, AttributeError) as error:
        raise TaskError(f"{file.name} cannot be read: {first_line(error)}") from error


def _is_copied_into_image(file: Path) -> bool:
    """Return whether the Dockerfile beside a file puts it into the image."""
    dockerfile = file.with_name("Dockerfile")
    instructions = iter_instructions(read_text(dockerfile)) if dockerfile.is_file() else ()
    copies = [split_flags(arguments) for keyword, arguments in instructions if keyword in ("COPY", "ADD")]
    try:
        sources = []
        for flags, paths in copies:
            if "from" not in flags:
                sources += split_listed_words(paths)[:-1]
        names = [posixpath.normpath(f"/{source}").lstrip("/") for source in sources]
        return any(not name or compile_name_pattern(name).fullmatch(file.name) for name in names)
    except ValueError:  # The build will report the malformed line.
        return False


def _parse_compose(document: Mapping[str, Any], context: Path, variables: ComposeVariables) -> Compose:
    declared = {"main": {}, **(document.get("services") or {})}
    services = {str(name): variables.fill_service(dict(service or {})) for name, service in declared.items()}
    dependencies = {name: service.get("depends_on", ()) for name, service in services.items()}
    start_order = graphlib.TopologicalSorter(dependencies).static_order()
    mounts = read_mounts(services)
    sidecars = [_parse_sidecar(name, services, mounts, context) for name in start_order if name != "main"]

    unmet_needs = []
    for name in services:
        unmet_needs += [f"{need} for the service {name}" for need in _iter_unmet_needs(name, services)]
    unmet_needs += iter_unsupported_mounts(mounts, context)
    unmet_needs += [f"{key} in its compose file" for key in map(str, document) if not _TOP_KEY.fullmatch(key)]
    for name in _read_env_file_names(context / ".env"):
        if name in variables.host_lookups:
            unmet_needs.append(f"{name} from a .env file")

    main = services["main"]
    command = _split_command(main.get("command"))
    is_idle = not command or _IDLE_COMMAND.fullmatch(" ".join(command))
    networks = document.get("networks") or {}
    is_internal = all(is_true((networks.get(name) or {}).get("internal")) for name in _read_networks(main))
    return Compose(
        sidecars=tuple(sidecars),
        unmet_needs=tuple(unmet_needs),
        volumes=find_shared_volumes(mounts),
        env=main["environment"],
        workdir=_read_workdir(main),
        aliases=_read_aliases(main),
        extra_lines=build_copy_lines("main", mounts),
        entrypoint=_split_command(main.get("entrypoint")),
        command=None if is_idle else command,
        is_offline=is_internal or main.get("network_mode") == "none",
    )


def _read_env_file_names(env_file: Path) -> list[str]:
    """Return the variables of a .env file, which Compose would use where the host does not set them."""
    text = decode(read_bytes(env_file, input_limits.SETTINGS_BYTES)) if env_file.is_file() else ""
    return re.findall(r"^[ \t]*+(?:export[ \t]+)?(\w++)[ \t]*[=:]", text, re.M)


def _iter_unmet_needs(name: str, services: Mapping[str, Service]) -> Iterator[str]:
    """Yield a description of each thing that a service asks for and no sandbox provides."""
    service = services[name]
    is_sidecar = name != "main"
    yield from _iter_unsupported_keys(service, is_sidecar)

    resources = (service.get("deploy") or {}).get("resources") or {}
    if "devices" in (resources.get("reservations") or {}):
        yield "devices"

    # All services share the loopback, so the agent would reach one that the task means to keep from it.
    is_on_own_networks = is_sidecar and "network_mode" not in service
    if is_on_own_networks and _read_networks(service).isdisjoint(_read_networks(services["main"])):
        yield "a network that main cannot reach"

    if "main" in service.get("depends_on", ()):
        yield "a start after main"
    for dependency, condition in _read_start_conditions(service).items():
        if condition == "service_healthy" and "test" not in services[dependency].get("healthcheck", ()):
            yield f"the HEALTHCHECK of {dependency}'s image, in place of one in the compose file,"


def _iter_unsupported_keys(service: Service, is_sidecar: bool) -> Iterator[str]:
    supported = _IGNORED_KEYS | _SERVICE_KEYS
    if is_sidecar:
        supported |= _SIDECAR_ONLY_KEYS
    defaults = _SIDECAR_DEFAULTS if is_sidecar else _MAIN_DEFAULTS
    supported |= {key for key, values in defaults.items() if service.get(key) in values}
    yield from sorted(key for key in service.keys() - supported if not key.startswith("x-"))

    if is_sidecar and isinstance(service.get("build"), dict):
        yield from (f"build.{key}" for key in sorted(service["build"].keys() - _BUILD_KEYS))
    healthcheck = service.get("healthcheck") or {}
    yield from (f"healthcheck.{key}" for key in sorted(healthcheck.keys() - _HEALTHCHECK_KEYS))


def _parse_sidecar(
    name: str, services: Mapping[str, Service], mounts: Sequence[Mount], folder: Path
) -> Sidecar:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name):
        raise ValueError(f"{name!r} is not a name for a service")
    service = services[name]

    build = service.get("build") or {}
    if isinstance(build, str):
        build = {"context": build}
    context = resolve_links(folder / build.get("context", "."))
    dockerfile = resolve_links(context / build.get("dockerfile", "Dockerfile"))
    if not all(is_inside(path, folder) for path in (context, dockerfile)):
        raise ValueError(f"the service {name} is built outside {folder.name}/")
    has_image = dockerfile.is_file() if build else service.get("image")
    if not has_image:
        raise ValueError(f"the service {name} has neither an image nor a Dockerfile")

    healthcheck = service.get("healthcheck") or {}
    attempts = int(healthcheck.get("retries", 3)) + 1
    retry_seconds = attempts * _parse_seconds(healthcheck.get("interval", "30s"))
    user_line = f"USER {service['user']}\n" if "user" in service else ""
    awaited_conditions = {_read_start_conditions(other).get(name) for other in services.values()}
    build_arguments = parse_variables(build.get("args"))
    return Sidecar(
        name=name,
        aliases=_read_aliases(service),
        image=None if build else str(service["image"]),
        context=context,
        dockerfile=dockerfile,
        build_arguments={key: value for key, value in build_arguments.items() if value is not None},
        extra_lines=build_copy_lines(name, mounts) + user_line,
        entrypoint=_split_command(service.get("entrypoint")),
        command=_split_command(service.get("command")),
        env=service["environment"],
        workdir=_read_workdir(service),
        probe=None if is_true(healthcheck.get("disable")) else _parse_health_test(healthcheck.get("test")),
        start_seconds=_parse_seconds(healthcheck.get("start_period", "0s")) + retry_seconds,
        runs_once="service_completed_successfully" in awaited_conditions,
    )


def _read_start_conditions(service: Service) -> dict[str, str | None]:
    """Return the `condition` on which a service waits for each of its dependencies."""
    dependencies = service.get("depends_on")
    if not isinstance(dependencies, dict):
        return {}
    return {name: (options or {}).get("condition") for name, options in dependencies.items()}


def _read_networks(service: Service) -> set[str]:
    if service.get("network_mode") == "none":
        return set()
    return set(service.get("networks") or ["default"])


def _read_aliases(service: Service) -> tuple[str, ...]:
    names = [service.get("container_name"), service.get("hostname")]
    if isinstance(service.get("networks"), dict):
        for network in service["networks"].values():
            names += (network or {}).get("aliases", ())
    return tuple(str(name) for name in names if name)


def _read_workdir(service: Service) -> str | None:
    workdir = service.get("working_dir")
    return None if workdir is None else str(workdir)


def _split_command(command: Any) -> list[str] | None:
    """Return the words of a command, which may be written as one text or as a list."""
    if command is None:
        return None
    words = shlex.split(command) if isinstance(command, str) else command
    return [str(word) for word in words]


def _parse_health_test(test: Any) -> list[str] | None:
    """Return the command that a healthcheck's `test` runs, or None if it runs none."""
    if isinstance(test, str):
        test = ["CMD-SHELL", test]
    kind, *words = _split_command(test) or ["NONE"]
    if kind == "CMD":
        return words
    if kind == "CMD-SHELL":
        return ["/bin/sh", "-c", *words]
    return None


def _parse_seconds(duration: object) -> float:
    """Return the seconds in a duration such as `1m30s`."""
    parts = re.findall(r"(?<![\d.])([\d.]+)(us|ms|s|m|h)", str(duration))
    return sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in parts)
