"""What a task, or a user, lets a sandbox reach."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Annotated

from pydantic import AfterValidator

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_NAME = re.compile(rf"(\*\.)?{_LABEL}(\.{_LABEL})*")


def normalize_host(text: str) -> str:
    """Return an entry of an allow-list in its usual spelling. Raise ValueError if it is not one."""
    entry = text.strip().lower().rstrip(".")
    if _as_range(entry) is None and not _NAME.fullmatch(entry):
        raise ValueError(
            f"{text[:80]!r} should be like example.com, *.example.com, 192.0.2.1 or 192.0.2.0/24, "
            "with no scheme, port or path"
        )
    return entry


AllowedHost = Annotated[str, AfterValidator(normalize_host)]


@dataclass(frozen=True)
class NetworkPolicy:
    """A public policy allows every host. Any other allows its `allowed_hosts` alone."""

    is_public: bool = False
    allowed_hosts: tuple[str, ...] = ()

    @property
    def allows_any(self) -> bool:
        return self.is_public or bool(self.allowed_hosts)

    def allows(self, host: str) -> bool:
        """Say whether it allows a host, or all that a pattern or a range stands for."""
        return self.is_public or is_listed(host, self.allowed_hosts)


def is_listed(host: str, entries: Iterable[str]) -> bool:
    """Match names with names and addresses with ranges. No name is looked up."""
    addresses = _as_range(host)
    if addresses is None:
        return any(
            host == entry or (entry.startswith("*.") and host.endswith(entry[1:])) for entry in entries
        )
    ranges = filter(None, map(_as_range, entries))
    return any(addresses[0] in one and addresses[-1] in one for one in ranges)


def _as_range(text: str) -> IPv4Network | IPv6Network | None:
    with suppress(ValueError):
        return ip_network(text)
    return None
