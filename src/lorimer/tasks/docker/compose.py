"""A task's compose file: the services that run beside `main`, and what it changes about `main`."""

import graphlib
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorimer.core import input_limits
from lorimer.core.errors import InputError, TaskError, first_line
from lorimer.core.text import decode, read_bytes, read_text
from lorimer.tasks.docker.compose_variables import MAIN_IMAGE, ComposeVariables, as_table
from lorimer.tasks.docker.compose_volumes import Mount, copy_lines, mounts_of, shared_volumes, unmet_mounts
from lorimer.tasks.docker.syntax import iter_instructions, split_flags, split_listed_words
from lorimer.tasks.docker.wildcards import name_pattern
from lorimer.tasks.docker.yaml_file import ComposeLoader, is_true, read_yaml
from lorimer.tasks.files.listing import is_inside, real_path
from lorimer.tasks.harbor.host_references import HostReferences

Service = dict[str, Any]

# Harbor reads the first alone.
COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
_WITHOUT_EFFECT = {
    *("expose", "ports", "pull_policy", "restart", "stdin_open", "tty", "labels", "logging", "init"),
    *("platform", "stop_grace_period", "stop_signal", "deploy", "cpus", "mem_limit", "mem_reservation"),
}
_OF_EVERY_SERVICE = {
    *("depends_on", "environment", "working_dir", "command", "entrypoint", "volumes"),
    *("container_name", "hostname", "networks"),
}
_OF_A_HEALTHCHECK = {"test", "interval", "timeout", "retries", "start_period", "start_interval", "disable"}
_OF_A_SIDECAR = {"image", "build", "healthcheck", "user"}
# With these values, a key asks for what the service would get anyway.
_USUAL_OF_MAIN: dict[str, tuple[object, ...]] = {
    "build": (
        ".",
        {"context": "."},
        {"context": ".", "dockerfile": "Dockerfile"},
        {"dockerfile": "Dockerfile"},
    ),
    "image": (MAIN_IMAGE,),
    "network_mode": ("bridge", "none"),
}
_USUAL_OF_A_SIDECAR: dict[str, tuple[object, ...]] = {"network_mode": ("service:main",)}
_IDLE_COMMAND = re.compile(r"((/bin/)?(ba)?sh -c )?(sleep infinity|tail -f /dev/null)")
# Configs and secrets have no effect until a service names one, which is refused there.
_TOP_KEY = re.compile(r"services|networks|volumes|version|name|configs|secrets|x-.*")
_SECONDS = {"us": 1e-6, "ms": 0.001, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Sidecar:
    """It has an `image`, or else a `dockerfile` and its `context`. `probe` succeeds once it is ready."""

    name: str
    aliases: tuple[str, ...]
    image: str | None
    context: Path
    dockerfile: Path
    build_arguments: dict[str, str]
    extra_lines: str  # of a Dockerfile over its image, whose context is the compose file's folder
    entrypoint: list[str] | None
    command: list[str] | None
    env: dict[str, str]
    workdir: str | None
    probe: list[str] | None
    start_seconds: float
    runs_once: bool  # The next service starts when it has ended.


@dataclass(frozen=True)
class Compose:
    """Sidecars are in the order in which they start. The fields after `volumes` are those of `main`."""

    sidecars: tuple[Sidecar, ...] = ()
    unmet_needs: tuple[str, ...] = ()
    volumes: tuple[Mount, ...] = ()  # that several services share
    env: dict[str, str] = field(default_factory=dict)
    workdir: str | None = None
    aliases: tuple[str, ...] = ()
    extra_lines: str = ""
    entrypoint: list[str] | None = None
    command: list[str] | None = None  # None if it would only wait
    is_offline: bool = False

    @property
    def host_names(self) -> list[str]:
        """All the services share one network, so each name is the loopback's."""
        names = [name for one in self.sidecars for name in (one.name, *one.aliases)]
        return list(dict.fromkeys([*names, "main", *self.aliases])) if names else []


def read_compose(context: Path, variables: ComposeVariables | None = None) -> Compose:
    file = next((context / name for name in COMPOSE_FILES if (context / name).is_file()), None)
    if file is None:
        return Compose()
    may_be_fixture = file.name != COMPOSE_FILES[0] and _is_copied(file)
    try:
        document = read_yaml(file, ComposeLoader)
    except (ValueError, InputError) as error:
        if may_be_fixture:  # Mending it may be the task.
            return Compose()
        raise TaskError(str(error)) from error
    try:
        declared = document.get("services") or {}
        if may_be_fixture and "main" not in declared:
            return Compose()
        return _compose(document, context, variables or ComposeVariables({}, HostReferences({})))
    except KeyError as error:
        raise TaskError(f"{file.name}: a service depends on {error}, which is not one") from error
    except (RecursionError, OverflowError, ValueError, TypeError, AttributeError) as error:
        raise TaskError(f"{file.name} cannot be read: {first_line(error)}") from error


def _is_copied(file: Path) -> bool:
    """Say whether the Dockerfile beside a file puts it into the image."""
    dockerfile = file.with_name("Dockerfile")
    lines = iter_instructions(read_text(dockerfile)) if dockerfile.is_file() else ()
    copies = [split_flags(arguments) for keyword, arguments in lines if keyword in ("COPY", "ADD")]
    with suppress(ValueError):  # The build reports a malformed line.
        sources = [
            word for flags, paths in copies if "from" not in flags for word in split_listed_words(paths)[:-1]
        ]
        names = [posixpath.normpath(f"/{source}").lstrip("/") for source in sources]
        return any(not name or name_pattern(name).fullmatch(file.name) for name in names)
    return False


def _compose(document: Mapping[str, Any], context: Path, variables: ComposeVariables) -> Compose:
    declared = {"main": {}, **(document.get("services") or {})}
    services = {str(name): variables.fill_service(dict(one or {})) for name, one in declared.items()}
    order = graphlib.TopologicalSorter({name: one.get("depends_on", ()) for name, one in services.items()})
    mounts = mounts_of(services)
    sidecars = [_sidecar(name, services, mounts, context) for name in order.static_order() if name != "main"]
    needs = [f"{need} for the service {name}" for name in services for need in _needs(name, services)]
    needs += unmet_mounts(mounts, context)
    needs += [f"{key} in its compose file" for key in map(str, document) if not _TOP_KEY.fullmatch(key)]
    needs += [
        f"{name} from a .env file" for name in _names_in(context / ".env") if name in variables.asked_of_host
    ]
    main = services["main"]
    command = _words(main.get("command"))
    networks = document.get("networks") or {}
    is_internal = all(is_true((networks.get(name) or {}).get("internal")) for name in _networks(main))
    return Compose(
        sidecars=tuple(sidecars),
        unmet_needs=tuple(needs),
        volumes=shared_volumes(mounts),
        env=main["environment"],
        workdir=_text(main.get("working_dir")),
        aliases=_aliases(main),
        extra_lines=copy_lines("main", mounts),
        entrypoint=_words(main.get("entrypoint")),
        command=None if not command or _IDLE_COMMAND.fullmatch(" ".join(command)) else command,
        is_offline=is_internal or main.get("network_mode") == "none",
    )


def _names_in(env_file: Path) -> list[str]:
    """Compose would take these variables from the file, where the host does not set them."""
    text = decode(read_bytes(env_file, input_limits.SETTINGS_BYTES)) if env_file.is_file() else ""
    return re.findall(r"^[ \t]*+(?:export[ \t]+)?(\w++)[ \t]*[=:]", text, re.M)


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _needs(name: str, services: Mapping[str, Service]) -> Iterator[str]:
    """Name what the service asks for that no sandbox gives."""
    service = services[name]
    usual = _USUAL_OF_MAIN if name == "main" else _USUAL_OF_A_SIDECAR
    known = _WITHOUT_EFFECT | _OF_EVERY_SERVICE | (set() if name == "main" else _OF_A_SIDECAR)
    known |= {key for key, values in usual.items() if service.get(key) in values}
    yield from sorted(key for key in service.keys() - known if not key.startswith("x-"))
    if isinstance(service.get("build"), dict) and name != "main":
        yield from (
            f"build.{key}" for key in sorted(service["build"].keys() - {"context", "dockerfile", "args"})
        )
    health_keys = (service.get("healthcheck") or {}).keys()
    yield from (f"healthcheck.{key}" for key in sorted(health_keys - _OF_A_HEALTHCHECK))
    resources = (service.get("deploy") or {}).get("resources") or {}
    if "devices" in (resources.get("reservations") or {}):
        yield "devices"
    # All share the loopback, so the agent would reach a service that the task keeps from it.
    if (
        name != "main"
        and "network_mode" not in service
        and not _networks(service) & _networks(services["main"])
    ):
        yield "a network that main cannot reach"
    if "main" in service.get("depends_on", ()):
        yield "a start after main"
    for other, condition in _conditions(service).items():
        if condition == "service_healthy" and "test" not in services[other].get("healthcheck", ()):
            yield f"the HEALTHCHECK of {other}'s image, in place of one in the compose file,"


def _conditions(service: Service) -> dict[str, str | None]:
    earlier = service.get("depends_on")
    if not isinstance(earlier, dict):
        return {}
    return {name: (wanted or {}).get("condition") for name, wanted in earlier.items()}


def _networks(service: Service) -> set[str]:
    return set() if service.get("network_mode") == "none" else set(service.get("networks") or ["default"])


def _aliases(service: Service) -> tuple[str, ...]:
    names = [service.get("container_name"), service.get("hostname")]
    if isinstance(service.get("networks"), dict):
        names += [name for one in service["networks"].values() for name in (one or {}).get("aliases", ())]
    return tuple(str(name) for name in names if name)


def _sidecar(name: str, services: Mapping[str, Service], mounts: Sequence[Mount], folder: Path) -> Sidecar:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name):
        raise ValueError(f"{name!r} is not a name for a service")
    service = services[name]
    build = service.get("build") or {}
    build = {"context": build} if isinstance(build, str) else build
    context = real_path(folder / build.get("context", "."))
    dockerfile = real_path(context / build.get("dockerfile", "Dockerfile"))
    if not all(is_inside(path, folder) for path in (context, dockerfile)):
        raise ValueError(f"the service {name} is built outside {folder.name}/")
    if not (dockerfile.is_file() if build else service.get("image")):
        raise ValueError(f"the service {name} has neither an image nor a Dockerfile")
    health = service.get("healthcheck") or {}
    waits = (int(health.get("retries", 3)) + 1) * _seconds(health.get("interval", "30s"))
    user_line = f"USER {service['user']}\n" if "user" in service else ""
    awaited_as = {_conditions(other).get(name) for other in services.values()}
    return Sidecar(
        name=name,
        aliases=_aliases(service),
        image=None if build else str(service["image"]),
        context=context,
        dockerfile=dockerfile,
        build_arguments={key: one for key, one in as_table(build.get("args")).items() if one is not None},
        extra_lines=copy_lines(name, mounts) + user_line,
        entrypoint=_words(service.get("entrypoint")),
        command=_words(service.get("command")),
        env=service["environment"],
        workdir=_text(service.get("working_dir")),
        probe=None if is_true(health.get("disable")) else _probe(health.get("test")),
        start_seconds=_seconds(health.get("start_period", "0s")) + waits,
        runs_once="service_completed_successfully" in awaited_as,
    )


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
        for amount, unit in re.findall(r"(?<![\d.])([\d.]+)(us|ms|s|m|h)", str(duration))
    )
