"""A trainer's pods beyond the stage's own, as an Indexed Job."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from lorimer.cluster.jobs import Job, running
from lorimer.cluster.site import Site
from lorimer.config import Config


@contextmanager
def trainer_pods(
    site: Site, arguments: list[str], labels: Mapping[str, str], config: Config, say: Callable[[str], None]
) -> Iterator[Callable[[], None]]:
    """They are like the stage's. Yields a function that raises if one has failed."""
    name, train = f"lorimer-trainer-{uuid.uuid4().hex[:12]}", config.train
    container = {"image": site.image, "command": ["python", "-m", "lorimer.training.pod"], "args": arguments}
    job = Job(
        name,
        "trainer",
        "the trainer",
        "train.pods or train.gpus",
        train.pods - 1,
        train.gpus,
        site.memory,
        container,
    )
    say(f"starting the trainer's other pods, {name}")
    with running(site, job, labels, config.cluster.pending_seconds, say) as pods:
        yield pods.check
