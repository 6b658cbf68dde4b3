"""The `volumes` of a compose file's services."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorimer.tasks.docker.compose_variables import HOST_LOGS
from lorimer.tasks.docker.yaml_file import is_true
from lorimer.tasks.files.listing import is_inside, real_path

_PLAIN_PATH = re.compile(r"[\w@+=./ -]+")
_OWN_FOLDERS = re.compile(r"/(tests|solution|logs(/verifier(/.*)?)?)?|/(tests|solution)/.*")


@dataclass(frozen=True)
class Mount:
    """`source` is a path if it starts with a dot or a slash, and otherwise a volume's name, or empty."""

    service: str
    source: str
    target: str
    is_read_only: bool

    @property
    def is_volume(self) -> bool:
        return not self.source.startswith((".", "/", "~"))


def mounts_of(services: Mapping[str, Mapping[str, Any]]) -> list[Mount]:
    """Leave out Harbor's own mounts under /logs, which every sandbox has."""
    mounts = [_mount(name, entry) for name, one in services.items() for entry in one.get("volumes") or ()]
    return [one for one in mounts if not (one.service == "main" and one.source == HOST_LOGS)]


def shared_volumes(mounts: Sequence[Mount]) -> tuple[Mount, ...]:
    """A volume that one service has to itself is no different from a folder of its own."""
    return tuple(one for one in mounts if one.is_volume and one.source and _sharers(one, mounts))


def copy_lines(service: str, mounts: Sequence[Mount]) -> str:
    """Return Dockerfile lines that give the service a copy of each of the task's files that it mounts."""
    own = [one for one in mounts if one.service == service and not one.is_volume]
    return "".join(f"COPY {json.dumps([one.source, one.target])}\n" for one in own)


def unmet_mounts(mounts: Sequence[Mount], context: Path) -> Iterator[str]:
    for mount in mounts:
        problem = _problem(mount, mounts, context)
        if problem:
            yield f"{problem} for the service {mount.service}"


def _problem(mount: Mount, mounts: Sequence[Mount], context: Path) -> str | None:
    is_plain = mount.target.startswith("/") and _PLAIN_PATH.fullmatch(mount.source + mount.target)
    if not is_plain or (mount.service == "main" and _OWN_FOLDERS.fullmatch(mount.target)):
        return f"a volume at {mount.target}"
    if mount.is_volume:
        return None
    source = real_path(context / mount.source)
    if not (mount.source.startswith(".") and is_inside(source, context) and source.exists()):
        return f"a mount of {mount.source}, which is not in {context.name}/,"
    # Each service gets a copy, so none would see what another writes.
    may_be_written = not mount.is_read_only and (mount.service == "main" or source.is_dir())
    if may_be_written and _sharers(mount, mounts):
        return f"a writable mount of {mount.source} that another service shares"
    return None


def _sharers(mount: Mount, mounts: Sequence[Mount]) -> list[Mount]:
    return [one for one in mounts if Path(one.source) == Path(mount.source) and one.service != mount.service]


def _mount(service: str, entry: Any) -> Mount:
    if isinstance(entry, dict):
        source = str(entry.get("source", ""))
        if entry.get("type") == "bind" and not source.startswith((".", "/", "~")):
            source = f"./{source}"
        return Mount(service, source, _folder(entry.get("target")), is_true(entry.get("read_only")))
    source, _, rest = str(entry).partition(":")
    if not rest:
        return Mount(service, "", _folder(source), False)
    target, _, options = rest.partition(":")
    return Mount(service, source, _folder(target), "ro" in options.split(","))


def _folder(target: object) -> str:
    return str(Path(str(target)))
