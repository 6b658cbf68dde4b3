"""Starting a trainer: in this process if it can share the model with sampling, and else apart."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from lorimer.cluster.stage_pod import get_stage_pod
from lorimer.core.errors import InputError
from lorimer.pipeline.context.engines import InProcessEngine
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.devices import trainer_variables
from lorimer.pipeline.loop.limits import meter_gpus
from lorimer.store.locations import make_absolute
from lorimer.training.brief import Brief
from lorimer.training.crew import Crew
from lorimer.training.processes import Place, Processes
from lorimer.training.settings import TrainConfig

if TYPE_CHECKING:
    from lorimer.training.worker import Worker


@contextmanager
def trainer_of(
    context: RunContext,
    model: str,
    settings: TrainConfig,
    reference: str | None = None,
    check: Callable[[], None] = lambda: None,
) -> Iterator["Worker"]:
    """`model` and `reference` are keys in the store. `check` is called while it works, and may raise."""
    run, limits = context.run, context.config.episode
    brief = Brief(
        store=make_absolute(run.store.locate()),
        model=context.checkpoints.location(model),
        reference=reference and context.checkpoints.location(reference),
        revision=run.file.model_revision,
        origin=context.checkpoints.weights(model),
        settings=settings,
        temperature=limits.temperature,
        context_tokens=limits.context_tokens,
    )
    if not isinstance(context.engine, InProcessEngine):
        with (
            _apart(context, brief, model, reference, check) as crew,
            meter_gpus(run, settings.gpus * settings.pods),
        ):
            yield cast("Worker", crew)
            crew.close()
    else:
        with _here(context, brief, model, reference) as worker, meter_gpus(run, settings.gpus):
            yield worker


@contextmanager
def _here(context: RunContext, brief: Brief, model: str, reference: str | None) -> Iterator["Worker"]:
    from lorimer.training.worker import Worker

    assert isinstance(context.engine, InProcessEngine)
    here = brief.model_copy(update={"reference": reference and str(context.checkpoints.folder(reference))})
    worker, context.engine.loaded_key = Worker(here, policy=context.engine.policy(model)), None
    try:
        yield worker
    finally:
        worker.close()


def keep_model(context: RunContext, worker: "Worker", key: str) -> None:
    worker.save_model(key)
    if isinstance(context.engine, InProcessEngine) and worker.is_plain():
        context.engine.loaded_key = key


@contextmanager
def _apart(
    context: RunContext, brief: Brief, model: str, reference: str | None, check: Callable[[], None]
) -> Iterator[Crew]:
    config, run = context.config, context.run
    if site := get_stage_pod():
        from lorimer.cluster.trainer import trainer_job
        from lorimer.training.memory import estimate_trainer_pod_mb, read_dimensions

        memory_mb = estimate_trainer_pod_mb(
            read_dimensions(context.checkpoints.base_files), config.train, config.episode.context_tokens
        )
        with trainer_job(site, brief, memory_mb, run.labels, config, context.progress.say, check) as crew:
            yield crew
        return
    if config.train.pods > 1:
        raise InputError("train.pods is for a cluster")
    folders = {
        "model": str(context.checkpoints.folder(model)),
        "reference": reference and str(context.checkpoints.folder(reference)),
    }
    with (
        tempfile.TemporaryDirectory(prefix="lorimer-") as scratch,
        Processes(
            brief.model_copy(update=folders), Place(address=f"{scratch}/meeting"), trainer_variables(config)
        ) as ranks,
    ):
        yield Crew(ranks, check)
    run.store.release(model)
