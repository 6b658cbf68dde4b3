"""Starting a trainer: in this process if it can share the model with sampling, and else apart."""

import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, cast

from lorimer.cluster.site import own_site
from lorimer.errors import InputError
from lorimer.model.gpus import trainer_variables
from lorimer.stages.workbench import Workbench
from lorimer.store.locations import absolute
from lorimer.training.brief import Brief
from lorimer.training.crew import Crew, Place
from lorimer.training.settings import TrainConfig

if TYPE_CHECKING:
    from lorimer.training.worker import Worker


@contextmanager
def trainer_of(
    bench: Workbench,
    model: str,
    settings: TrainConfig,
    reference: str | None = None,
    check: Callable[[], None] = lambda: None,
) -> Iterator["Worker"]:
    """`model` and `reference` are keys in the store. `check` is called while it works, and may raise."""
    run, limits = bench.run, bench.config.episode
    brief = Brief(
        store=absolute(run.store.locate()),
        model=bench.location(model),
        reference=reference and bench.location(reference),
        revision=run.file.model_revision,
        settings=settings,
        temperature=limits.temperature,
        context_tokens=limits.context_tokens,
    )
    here = brief.model_copy(update={"reference": reference and str(bench.folder(reference))})
    if bench.is_served:
        with _apart(bench, brief, here.model_copy(update={"model": str(bench.folder(model))}), check) as crew:
            yield cast("Worker", crew)
            crew.close()
        run.store.release(model)
        return
    from lorimer.training.worker import Worker

    worker, bench.loaded = Worker(here, policy=bench.policy(model)), None
    try:
        yield worker
    finally:
        worker.close()


def keep_model(bench: Workbench, worker: "Worker", key: str) -> None:
    worker.save_model(key)
    if not bench.is_served and worker.is_plain():
        bench.loaded = key


@contextmanager
def _apart(bench: Workbench, brief: Brief, here: Brief, check: Callable[[], None]) -> Iterator[Crew]:
    config, site, checks = bench.config, own_site(), [check]
    with ExitStack() as stack:
        if config.train.pods == 1:
            place = Place(
                address=f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='lorimer-'))}/meeting"
            )
        elif site is None:
            raise InputError("train.pods is for a cluster")
        else:
            from lorimer.cluster.trainer import trainer_pods

            with socket.create_server(("", 0)) as probe:
                place = Place(address=site.address, port=probe.getsockname()[1])
            arguments = [brief.model_dump_json(), place.model_dump_json()]
            checks.append(
                stack.enter_context(
                    trainer_pods(site, arguments, bench.run.labels, config, bench.progress.say)
                )
            )

        def check_all() -> None:
            for one in checks:
                one()

        yield stack.enter_context(
            Crew(here, place, trainer_variables(config, is_alone=bool(site)), check_all)
        )
