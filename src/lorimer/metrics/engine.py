"""This module holds the metrics of the embedded engine and of model servers, and passes on vLLM's own."""

from collections.abc import Iterator
from contextlib import contextmanager

import urllib3
from prometheus_client import Counter, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from lorimer.metrics.registry import REGISTRY, LatestValues

_VLLM_PREFIX = "vllm:"
# Its labels name the loaded adapter, which gets a new name at every step.
_VLLM_ADAPTERS = "vllm:lora_requests_info"
_VLLM_TIMEOUT_SECONDS = 5

STATE = LatestValues(
    "lorimer_engine",
    {
        "requests_running": "The requests that the embedded engine is sampling.",
        "requests_waiting": "The requests that wait for room in the embedded engine.",
        "cache_usage_ratio": "The share of the embedded engine's prefix cache that is filled.",
        "weight_version": "The version of the weights that the model server has.",
        "serving": "1 if the model server is sampling, and 0 while it takes new weights.",
    },
)
_QUERIED_TOKENS = Counter(
    "lorimer_engine_prompt_tokens", "The prompt tokens that the embedded engine got.", registry=REGISTRY
)
_CACHED_TOKENS = Counter(
    "lorimer_engine_cached_tokens", "The prompt tokens that it found in its cache.", registry=REGISTRY
)
_SAMPLED_TOKENS = Counter("lorimer_engine_sampled_tokens", "The tokens that it sampled.", registry=REGISTRY)


def count_generation(prompt_tokens: int, cached_tokens: int, sampled_tokens: int) -> None:
    _QUERIED_TOKENS.inc(prompt_tokens)
    _CACHED_TOKENS.inc(cached_tokens)
    _SAMPLED_TOKENS.inc(sampled_tokens)


@contextmanager
def pass_on_vllm_metrics(url: str) -> Iterator[None]:
    """During the block, add to each scrape the metrics of the vLLM at this URL, which is on loopback."""
    collector = _VllmMetrics(url)
    REGISTRY.register(collector)
    try:
        yield
    finally:
        REGISTRY.unregister(collector)


class _VllmMetrics(Collector):
    def __init__(self, url: str) -> None:
        self._url = f"{url}/metrics"

    def collect(self) -> Iterator[Metric]:
        try:
            response = urllib3.request("GET", self._url, timeout=_VLLM_TIMEOUT_SECONDS, retries=False)
        except urllib3.exceptions.HTTPError:
            return  # The server's own metrics are still of use.
        if response.status != 200:
            return
        # Its other metrics describe its process, under the names that this process uses too.
        for family in text_string_to_metric_families(response.data.decode()):
            if family.name.startswith(_VLLM_PREFIX) and family.name != _VLLM_ADAPTERS:
                yield family
