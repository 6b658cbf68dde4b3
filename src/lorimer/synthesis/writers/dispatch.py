"""This module picks the writer: the user's own, a language model, or else the model-free writer.

The curriculum stage calls `list_offers` to learn what that writer can do. The synthesis stage then calls
`rewrite_tasks` to have it done.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from lorimer.core.records.calls import ModelUsage
from lorimer.core.seeds import derive_seed
from lorimer.curriculum.actions import ACTIONS, Action
from lorimer.curriculum.plan import RewriteOffer
from lorimer.curriculum.skills import find_related_skills, find_skills
from lorimer.model.thread import run_beside_model
from lorimer.store.base import Store
from lorimer.synthesis.settings import SynthesisSettings
from lorimer.synthesis.writers.base import Order, Writer
from lorimer.synthesis.writers.built_in import BuiltInWriter
from lorimer.synthesis.writers.miniwob import list_page_offers
from lorimer.synthesis.writers.model.backends import connect_to_writer
from lorimer.synthesis.writers.model.client import WriterClient
from lorimer.synthesis.writers.model.writer import ModelWriter, list_model_offers
from lorimer.synthesis.writers.model_free.writer import ModelFreeWriter
from lorimer.synthesis.writers.rewriter import Rewriter, RewriteResult
from lorimer.tasks.task import Task

if TYPE_CHECKING:
    from lorimer.rollout.samplers import Sampler

_OffersByTask = dict[str, Mapping[Action, RewriteOffer]]


def list_offers(
    pool: Mapping[str, Task], settings: SynthesisSettings, custom_writer: Writer | None = None
) -> _OffersByTask:
    """Return, for each task of the pool, the rewrites that the writer is able to make."""
    if custom_writer:
        return {name: _offer_every_action(task) for name, task in pool.items()}
    if settings.writer.is_model:
        return _list_offers_of_model(pool, settings)
    writer = _build_model_free_writer(pool, settings)
    return {name: writer.list_offers(name, task) for name, task in pool.items()}


def rewrite_tasks(
    rewriter: Rewriter,
    orders: Sequence[Order],
    settings: SynthesisSettings,
    call_store: Store,
    policy: "Sampler | None",
    on_each: Callable[[], None],
    custom_writer: Writer | None = None,
) -> tuple[list[RewriteResult], ModelUsage]:
    """Carry out the orders, and return their results with the tokens that the writing model used.

    The model's replies are kept in `call_store`. `policy` is needed only if the policy is the writer.
    If the model stops answering, the work that is under way is finished before that error is raised.
    """

    async def rewrite() -> tuple[list[RewriteResult], ModelUsage]:
        if custom_writer or not settings.writer.is_model:
            writer = custom_writer or _build_model_free_writer(rewriter.pool, settings)
            results = await rewriter.rewrite(orders, writer, on_each)
            return results, ModelUsage()

        async with connect_to_writer(settings, policy) as ask:
            client = WriterClient(ask, settings.writer, call_store)
            results = await rewriter.rewrite(orders, ModelWriter(client, settings), on_each)
        if client.failure:
            raise client.failure
        return results, client.usage

    return run_beside_model(rewrite())


def _offer_every_action(task: Task) -> Mapping[Action, RewriteOffer]:
    if not task.is_rewritable:
        return {}
    return dict.fromkeys(ACTIONS, RewriteOffer(find_skills(task)))


def _list_offers_of_model(pool: Mapping[str, Task], settings: SynthesisSettings) -> _OffersByTask:
    target_skills = sorted(settings.curriculum.cover)
    related_by_task = find_related_skills([find_skills(task) for task in pool.values()])
    offers: _OffersByTask = {}
    for (name, task), addable_skills in zip(pool.items(), related_by_task, strict=True):
        if target_skills:
            # Each task may also gain one target skill, so that a target can be met that no task is near.
            addable_skills |= {target_skills[derive_seed(name) % len(target_skills)]}
        offers[name] = {}
        if task.screen:
            offers[name] = list_page_offers(task)
        elif task.is_rewritable:
            offers[name] = list_model_offers(task, addable_skills, settings.writer)
    return offers


def _build_model_free_writer(pool: Mapping[str, Task], settings: SynthesisSettings) -> ModelFreeWriter:
    built_in = BuiltInWriter(settings.builtin.max_depth, settings.builtin.max_breadth)
    return ModelFreeWriter(pool, built_in, settings.seed)
