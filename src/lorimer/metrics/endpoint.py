"""This module serves /metrics. It takes no key, so it has a port of its own, which agents cannot reach."""

import sys
from functools import cache

from prometheus_client import disable_created_metrics, start_http_server

from lorimer.metrics.address import Address, find_address
from lorimer.metrics.registry import REGISTRY


def serve_metrics() -> None:
    """Serve this process's metrics from a thread until the process ends, if it has an address for them."""
    address = find_address()
    if address:
        _listen(address)


@cache
def _listen(address: Address) -> None:
    disable_created_metrics()
    try:
        start_http_server(address.port, address.host, REGISTRY)
    except OSError as error:  # The work matters more than its metrics.
        problem = f"cannot listen on {address.host}, port {address.port}: {error.strerror}"
        print(f"warning: this process serves no metrics, because it {problem}", file=sys.stderr)
