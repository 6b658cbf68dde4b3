"""Handing orders to the writer that the settings name."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from lorimer.config.whole import Config
from lorimer.core.records import ModelUsage
from lorimer.core.seeds import derive_seed
from lorimer.curriculum.actions import ACTIONS, Action
from lorimer.curriculum.plan import Offer
from lorimer.curriculum.skills import neighbours, skills_of
from lorimer.model.thread import run_beside_model
from lorimer.store.base import Store
from lorimer.synthesis.model.calls import Caller, spending_on
from lorimer.synthesis.model.sources import asking
from lorimer.synthesis.model.writer import ModelWriter, model_offers
from lorimer.synthesis.model_free.writer import ModelFreeWriter
from lorimer.synthesis.rewriting import Outcome, Workshop
from lorimer.synthesis.settings_writer import SettingsWriter
from lorimer.synthesis.writer import Order, Writer
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler


def offers_for(
    pool: Mapping[str, Task], config: Config, own: Writer | None = None
) -> dict[str, Mapping[Action, Offer]]:
    if own:
        return {
            name: dict.fromkeys(ACTIONS if task.has_oracle else (), Offer(frozenset(skills_of(task))))
            for name, task in pool.items()
        }
    if not config.writer.is_model:
        writer = _model_free(pool, config)
        return {name: writer.offers(name, task) for name, task in pool.items()}
    wanted, offers = sorted(config.curriculum.cover), {}
    for (name, task), near in zip(pool.items(), neighbours(list(map(skills_of, pool.values()))), strict=True):
        # One wanted skill besides, so that a target can be met that no task is near.
        extra = {wanted[derive_seed(name) % len(wanted)]} if wanted else set()
        offers[name] = model_offers(task, near | extra, config.writer) if task.has_oracle else {}
    return offers


def commission(
    workshop: Workshop,
    orders: Sequence[Order],
    config: Config,
    calls: Store,
    policy: "Sampler | None",
    on_each: Callable[[], None],
    own: Writer | None = None,
) -> tuple[list[Outcome], ModelUsage]:
    """If the writing model stops answering, the work that is under way is finished before that is raised."""

    async def work() -> tuple[list[Outcome], ModelUsage]:
        if own or not config.writer.is_model:
            return await workshop.rewrite(
                orders, own or _model_free(workshop.pool, config), on_each
            ), ModelUsage()
        async with asking(config, policy) as ask:
            caller = Caller(ask, config.writer, calls)
            writer = ModelWriter(caller, config)
            outcomes = await workshop.rewrite(orders, writer, on_each)
        if caller.failure:
            raise caller.failure
        return outcomes, spending_on(caller.used, config.writer)

    return run_beside_model(work())


def _model_free(pool: Mapping[str, Task], config: Config) -> ModelFreeWriter:
    built_in = SettingsWriter(config.builtin.max_depth, config.builtin.max_breadth)
    return ModelFreeWriter(pool, built_in, config.seed)
