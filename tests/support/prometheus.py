"""A real Prometheus, from conda-forge."""

from contextlib import contextmanager

import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from lorimer.harness.recipes.install import Install, ensure_installed
from support.servers import free_ports, process


def install_prometheus():
    return ensure_installed(Install(conda=["prometheus=2"])) / "bin/prometheus"


@contextmanager
def prometheus(folder, job):
    """Scrapes that job every second. Yields a function that calls a route of its API."""
    settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [{"job_name": "lorimer", **job}]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [install_prometheus(), f"--config.file={folder}/prometheus.yml"]
    command += [f"--storage.tsdb.path={folder}/prometheus", f"--web.listen-address={address}"]

    def ask(route, **parameters):
        return requests.get(f"http://{address}/api/v1/{route}", params=parameters, timeout=30).json()["data"]

    with process(command, f"http://{address}/-/ready"):
        yield ask


def scrape(port):
    return requests.get(f"http://127.0.0.1:{port}/metrics", timeout=30).text


def read_samples(text):
    """Return each value by its name, followed by its labels' values."""
    families = text_string_to_metric_families(text)
    samples = [sample for family in families for sample in family.samples]
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}
