"""A run's own model servers, as a Job."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from lorimer.cluster.gang import running
from lorimer.cluster.images import gpu_image
from lorimer.cluster.jobs import Job
from lorimer.cluster.site import Site, url_of
from lorimer.config.whole import Config

_PORT = 8000


@contextmanager
def model_server(
    site: Site,
    name: str,
    arguments: list[str],
    labels: Mapping[str, str],
    config: Config,
    say: Callable[[str], None],
) -> Iterator[str]:
    """Yields its replicas' addresses once they answer."""
    engine = config.engine
    container = {
        "image": gpu_image(site.image) if engine.gpus or engine.is_vllm else site.image,
        "command": ["lorimer", "engine", "--host", "$(POD_IP)", "--port", str(_PORT)],
        "args": arguments,
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "readinessProbe": {
            "httpGet": {"path": "/health", "port": _PORT},
            "periodSeconds": 1,
            "timeoutSeconds": 10,
        },
    }
    remedy, role = "lower engine.gpus, engine.replicas or engine.memory_mb", config.cluster.role("engine")
    job = Job(
        name,
        "engine",
        "the model server",
        remedy,
        engine.replicas,
        engine.gpus,
        engine.memory_mb,
        container,
        role,
    )
    with running(site, job, labels, config.patience, say) as pods:
        yield ",".join(
            url_of(site.api.get("pods", pod)["status"]["podIP"], _PORT) for pod in sorted(pods.states)
        )
