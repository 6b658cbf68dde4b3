"""Handing orders to the writer that the settings name."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from lorimer.core.records import ModelUsage
from lorimer.core.seeds import derive_seed
from lorimer.curriculum.actions import ACTIONS, Action
from lorimer.curriculum.plan import RewriteOffer
from lorimer.curriculum.skills import find_related_skills, find_skills
from lorimer.model.thread import run_beside_model
from lorimer.store.base import Store
from lorimer.synthesis.settings import SynthesisSettings
from lorimer.synthesis.writers.base import Order, Writer
from lorimer.synthesis.writers.built_in import BuiltInWriter
from lorimer.synthesis.writers.model.backends import connect_to_writer
from lorimer.synthesis.writers.model.client import WriterClient, spending_on
from lorimer.synthesis.writers.model.writer import ModelWriter, model_offers
from lorimer.synthesis.writers.model_free.writer import ModelFreeWriter
from lorimer.synthesis.writers.rewriter import Rewriter, RewriteResult
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler


def list_offers(
    pool: Mapping[str, Task], config: SynthesisSettings, own: Writer | None = None
) -> dict[str, Mapping[Action, RewriteOffer]]:
    if own:
        return {
            name: dict.fromkeys(
                ACTIONS if task.has_oracle else (), RewriteOffer(frozenset(find_skills(task)))
            )
            for name, task in pool.items()
        }
    if not config.writer.is_model:
        writer = _model_free(pool, config)
        return {name: writer.offers(name, task) for name, task in pool.items()}
    wanted, offers = sorted(config.curriculum.cover), {}
    for (name, task), near in zip(
        pool.items(), find_related_skills(list(map(find_skills, pool.values()))), strict=True
    ):
        # One wanted skill besides, so that a target can be met that no task is near.
        extra = {wanted[derive_seed(name) % len(wanted)]} if wanted else set()
        offers[name] = model_offers(task, near | extra, config.writer) if task.has_oracle else {}
    return offers


def rewrite_tasks(
    workshop: Rewriter,
    orders: Sequence[Order],
    config: SynthesisSettings,
    calls: Store,
    policy: "Sampler | None",
    on_each: Callable[[], None],
    own: Writer | None = None,
) -> tuple[list[RewriteResult], ModelUsage]:
    """If the writing model stops answering, the work that is under way is finished before that is raised."""

    async def work() -> tuple[list[RewriteResult], ModelUsage]:
        if own or not config.writer.is_model:
            return await workshop.rewrite(
                orders, own or _model_free(workshop.pool, config), on_each
            ), ModelUsage()
        async with connect_to_writer(config, policy) as ask:
            caller = WriterClient(ask, config.writer, calls)
            writer = ModelWriter(caller, config)
            outcomes = await workshop.rewrite(orders, writer, on_each)
        if caller.failure:
            raise caller.failure
        return outcomes, spending_on(caller.used, config.writer)

    return run_beside_model(work())


def _model_free(pool: Mapping[str, Task], config: SynthesisSettings) -> ModelFreeWriter:
    built_in = BuiltInWriter(config.builtin.max_depth, config.builtin.max_breadth)
    return ModelFreeWriter(pool, built_in, config.seed)
