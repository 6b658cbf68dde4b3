"""This module reads the `volumes` of a compose file's services."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorimer.tasks.docker.compose_variables import HOST_LOGS
from lorimer.tasks.docker.yaml_file import is_true
from lorimer.tasks.files.listing import is_inside, resolve_links

_PLAIN_PATH = re.compile(r"[\w@+=./ -]+")
# The sandbox manages these folders of `main` itself.
_RESERVED_FOLDERS = re.compile(r"/(tests|solution|logs(/verifier(/.*)?)?)?|/(tests|solution)/.*")
_PATH_PREFIXES = (".", "/", "~")


@dataclass(frozen=True)
class Mount:
    """A Mount is one entry of a service's `volumes`."""

    service: str
    source: str
    """A path if it starts with `.`, `/` or `~`. Otherwise a volume's name, or empty for an anonymous one."""
    target: str
    is_read_only: bool

    @property
    def is_volume(self) -> bool:
        return not self.source.startswith(_PATH_PREFIXES)


def read_mounts(services: Mapping[str, Mapping[str, Any]]) -> list[Mount]:
    """Return all the services' mounts, except Harbor's own under /logs, which every sandbox has."""
    mounts = []
    for name, service in services.items():
        mounts += [_parse_mount(name, entry) for entry in service.get("volumes") or ()]
    return [mount for mount in mounts if not (mount.service == "main" and mount.source == HOST_LOGS)]


def find_shared_volumes(mounts: Sequence[Mount]) -> tuple[Mount, ...]:
    """Return the named volumes that several services mount. Any other is just a folder of its service."""
    return tuple(mount for mount in mounts if mount.is_volume and mount.source and _is_shared(mount, mounts))


def build_copy_lines(service: str, mounts: Sequence[Mount]) -> str:
    """Return Dockerfile lines that give a service a copy of each of the task's files that it mounts."""
    bind_mounts = [mount for mount in mounts if mount.service == service and not mount.is_volume]
    return "".join(f"COPY {json.dumps([mount.source, mount.target])}\n" for mount in bind_mounts)


def iter_unsupported_mounts(mounts: Sequence[Mount], context: Path) -> Iterator[str]:
    """Yield a description of each mount that no sandbox provides."""
    for mount in mounts:
        problem = _find_problem(mount, mounts, context)
        if problem:
            yield f"{problem} for the service {mount.service}"


def _find_problem(mount: Mount, mounts: Sequence[Mount], context: Path) -> str | None:
    is_plain = mount.target.startswith("/") and _PLAIN_PATH.fullmatch(mount.source + mount.target)
    is_reserved = mount.service == "main" and _RESERVED_FOLDERS.fullmatch(mount.target)
    if not is_plain or is_reserved:
        return f"a volume at {mount.target}"
    if mount.is_volume:
        return None

    source = resolve_links(context / mount.source)
    if not (mount.source.startswith(".") and is_inside(source, context) and source.exists()):
        return f"a mount of {mount.source}, which is not in {context.name}/,"

    # Each service gets its own copy, so none would see what another writes.
    may_be_written = not mount.is_read_only and (mount.service == "main" or source.is_dir())
    if may_be_written and _is_shared(mount, mounts):
        return f"a writable mount of {mount.source} that another service shares"
    return None


def _is_shared(mount: Mount, mounts: Sequence[Mount]) -> bool:
    return any(
        Path(other.source) == Path(mount.source) and other.service != mount.service for other in mounts
    )


def _parse_mount(service: str, entry: Any) -> Mount:
    """Parse an entry in Compose's long syntax, which is a table, or its short one, `SOURCE:TARGET:ro`."""
    if isinstance(entry, dict):
        source = str(entry.get("source", ""))
        if entry.get("type") == "bind" and not source.startswith(_PATH_PREFIXES):
            source = f"./{source}"
        return Mount(service, source, _normalize_path(entry.get("target")), is_true(entry.get("read_only")))

    source, _, rest = str(entry).partition(":")
    if not rest:
        return Mount(service, source="", target=_normalize_path(source), is_read_only=False)
    target, _, options = rest.partition(":")
    return Mount(service, source, _normalize_path(target), is_read_only="ro" in options.split(","))


def _normalize_path(target: object) -> str:
    return str(Path(str(target)))
