"""This module says where a process serves its metrics, and how Prometheus finds a pod that does."""

import os
from dataclasses import dataclass

from lorimer.core.errors import InputError

HOST_VARIABLE = "LORIMER_METRICS_HOST"
PORT_VARIABLE = "LORIMER_METRICS_PORT"
# manifests/monitoring names this port too. No NetworkPolicy opens it to sandboxes.
POD_PORT = 24690
POD_ANNOTATIONS = {"prometheus.io/scrape": "true", "prometheus.io/port": str(POD_PORT)}

_STAGE_ADDRESS_VARIABLE = "LORIMER_POD_IP"
_MAX_PORT = 65535


@dataclass(frozen=True)
class Address:
    host: str
    port: int


def find_address() -> Address | None:
    """Return where to listen. A pod listens unless the port is 0, and any other process only if asked to."""
    host = os.environ.get(HOST_VARIABLE) or os.environ.get(_STAGE_ADDRESS_VARIABLE)
    port = os.environ.get(PORT_VARIABLE, "").strip()
    # Kubernetes sets this variable to a URL if the namespace has a Service called lorimer-metrics.
    if not port or port.startswith("tcp://"):
        port = str(POD_PORT if host else 0)
    if not port.isdecimal() or int(port) > _MAX_PORT:
        raise InputError(f"{PORT_VARIABLE} should be a port, or 0 for no metrics, but is {port!r}")
    return Address(host or "127.0.0.1", int(port)) if int(port) else None


def shift_port(offset: int) -> dict[str, str]:
    """Return the variable that gives a child process a port of its own, `offset` after this process's."""
    address = find_address()
    return {PORT_VARIABLE: str(address.port + offset)} if address else {}
