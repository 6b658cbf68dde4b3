"""This module describes which hosts a task, or a user, allows a sandbox to reach."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Annotated

from pydantic import AfterValidator

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_HOST_NAME = re.compile(rf"(\*\.)?{_LABEL}(\.{_LABEL})*")


def normalize_host(text: str) -> str:
    """Return an entry of an allow-list in its canonical spelling. Raise ValueError if it is malformed."""
    entry = text.strip().lower().rstrip(".")
    if _parse_ip_range(entry) is None and not _HOST_NAME.fullmatch(entry):
        raise ValueError(
            f"{text[:80]!r} should be like example.com, *.example.com, 192.0.2.1 or 192.0.2.0/24, "
            "with no scheme, port or path"
        )
    return entry


AllowedHost = Annotated[str, AfterValidator(normalize_host)]


@dataclass(frozen=True)
class NetworkPolicy:
    """A NetworkPolicy allows every host if it is public, and otherwise only its `allowed_hosts`."""

    is_public: bool = False
    allowed_hosts: tuple[str, ...] = ()

    @property
    def allows_any(self) -> bool:
        return self.is_public or bool(self.allowed_hosts)

    def allows(self, host: str) -> bool:
        """Return whether the policy allows a host, or every host that a pattern or a range stands for."""
        return self.is_public or is_listed(host, self.allowed_hosts)


def is_listed(host: str, entries: Iterable[str]) -> bool:
    """Return whether an allow-list covers a host.

    Names are compared with names, and addresses with ranges. No name is resolved.
    """
    addresses = _parse_ip_range(host)
    if addresses is None:
        return any(_matches_name(host, entry) for entry in entries)

    ranges = filter(None, map(_parse_ip_range, entries))
    return any(addresses[0] in ip_range and addresses[-1] in ip_range for ip_range in ranges)


def _matches_name(host: str, entry: str) -> bool:
    return host == entry or (entry.startswith("*.") and host.endswith(entry[1:]))


def _parse_ip_range(text: str) -> IPv4Network | IPv6Network | None:
    try:
        return ip_network(text)
    except ValueError:
        return None
