"""This module holds the registry of this process's metrics."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

# The library's global registry belongs to whichever program has imported Lorimer.
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

# A model call takes from a fraction of a second to many minutes, and an episode up to an hour.
SECONDS_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)


class LatestValues(Collector):
    """LatestValues are gauges that are absent until they are set, where a Gauge would report 0.

    Otherwise every process would report a loss, although only one trains. `descriptions` is by name.
    """

    def __init__(self, prefix: str, descriptions: Mapping[str, str]) -> None:
        self._prefix = prefix
        self._descriptions = descriptions
        self._values: Mapping[str, float] = {}
        REGISTRY.register(self)

    def set(self, **values: float) -> None:
        self._values = {**self._values, **values}  # a new mapping, since another thread may be reading

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, value in self._values.items():
            yield GaugeMetricFamily(f"{self._prefix}_{name}", self._descriptions[name], value)
