"""The optional warm-start stage does supervised learning on oracle solutions, or on a teacher's episodes."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from lorimer.core.errors import InputError, LorimerError, NonRetryableError
from lorimer.core.seeds import make_rng
from lorimer.core.tokens import EpisodeTokens
from lorimer.core.wording import format_count
from lorimer.pipeline.context.engines import InProcessEngine
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.episodes.assignments import WARM_START, plan_training_groups
from lorimer.pipeline.launch.launcher import WARM_START_ROUND, launch_ranks, open_in_process_trainer
from lorimer.runs import outputs
from lorimer.store.batches.index import BatchIndex
from lorimer.store.ledger import WorkUnit

if TYPE_CHECKING:
    from lorimer.training.trainer import Trainer


def warm_start(context: RunContext) -> None:
    """Record demonstrations and train the base model on them, if the run has a warm start."""
    unit = context.run.graph.warm_start
    if unit:
        context.run.ledger.run_once(unit, lambda: _demonstrate_and_train(context, unit))


def learn_from_demonstrations(
    context: RunContext, trainer: "Trainer", on_step: Callable[[int], None]
) -> None:
    """Train on the stored demonstrations and save the model. Every rank runs this.

    `on_step` is called on rank 0 after each step, with the number of demonstrations that it learnt from.
    """
    from lorimer.training.checkpoints.model_files import save_model

    run = context.run
    unit = run.graph.warm_start
    assert unit
    settings = context.config.warm_start
    demonstrations = _repeat(_load_demonstrations(context, unit), settings.epochs, context.config.seed)
    batch_size = settings.batch_size

    for step, start in enumerate(range(0, len(demonstrations), batch_size), 1):
        episodes = demonstrations[start : start + batch_size]
        metrics = trainer.train_on_demonstrations(episodes)
        if metrics.skipped:
            raise NonRetryableError("the warm start's loss is not finite; lower warm_start.learning_rate")
        if trainer.ranks.is_first:
            run.save(unit / outputs.update_name(step), metrics)
            on_step(len(episodes))

    trainer.ranks.run_on_first(lambda: run.own_files.protect_user_files(unit / outputs.MODEL))
    save_model(trainer, run.store, unit / outputs.MODEL)


def _demonstrate_and_train(context: RunContext, unit: WorkUnit) -> None:
    from lorimer.pipeline.workers.episodes import share_demonstrations

    run = context.run
    settings = context.config.warm_start
    has_teacher = bool(settings.teacher.url)
    pool = [task for task in run.load_pool(0) if has_teacher or task.verified]
    if not pool:
        raise InputError(
            "warm_start.demonstrations: no task has a solution to show; name a teacher, or set it to 0"
        )
    groups = list(islice(plan_training_groups(run, pool, 1, WARM_START), settings.demonstrations))

    with context.progress.phase("warm start", "imitation", len(groups) * settings.epochs) as advance:
        with share_demonstrations(context, pool) as (rollouts, demonstrator):
            batch = rollouts.run_into(run.open_journal(unit, "all"), groups, demonstrator=demonstrator)
        if batch.unseen_images_notice:
            context.progress.warn(f"warm start: {batch.unseen_images_notice}")
        passed = [episode for episode in batch.episodes if episode.passed]
        if has_teacher and not passed:
            raise LorimerError(
                f"the teacher passed none of its {len(groups)} episodes; a pass takes a reward of 1 or more"
            )
        run.save_batch(unit / outputs.DEMONSTRATIONS, BatchIndex(groups=[[episode] for episode in passed]))
        _train(context, unit, advance)

    context.progress.say(f"warm start: learnt from {format_count(len(passed), 'demonstration')}")
    if batch.dropped:
        context.progress.warn(f"warm start: {batch.dropped_notice}")
    failed_count = len(batch.episodes) - len(passed)
    if failed_count:
        cause = "the teacher did" if has_teacher else "typed as commands, their solutions do"
        context.progress.warn(
            f"{failed_count} of {len(groups)} demonstrations were left out: "
            f"{cause} not pass within an episode's limits"
        )
    _warn_of_long_replies(context, _load_demonstrations(context, unit))


def _load_demonstrations(context: RunContext, unit: WorkUnit) -> list[EpisodeTokens]:
    groups = context.run.load_tokens(unit / outputs.DEMONSTRATIONS).groups
    return [episode for group in groups for episode in group]


def _repeat(demonstrations: list[EpisodeTokens], epochs: int, seed: int) -> list[EpisodeTokens]:
    """Return the demonstrations of all the epochs. Each epoch after the first shuffles them."""
    repeated = list(demonstrations)
    for epoch in range(1, epochs):
        repeated += make_rng(seed, WARM_START, epoch).sample(demonstrations, len(demonstrations))
    return repeated


def _train(context: RunContext, unit: WorkUnit, advance: Callable[[], None]) -> None:
    def on_step(demonstration_count: int) -> None:
        for _ in range(demonstration_count):
            advance()

    if isinstance(context.engine, InProcessEngine):
        with open_in_process_trainer(context, WARM_START_ROUND, unit / outputs.MODEL) as trainer:
            learn_from_demonstrations(context, trainer, on_step)
    else:
        with launch_ranks(context, WARM_START_ROUND, on_step) as ranks:
            ranks.wait()


def _warn_of_long_replies(context: RunContext, demonstrations: Sequence[EpisodeTokens]) -> None:
    lengths = [len(call.completion_token_ids) for episode in demonstrations for call in episode.calls]
    longest = max(lengths, default=0)
    limit = context.config.episode.reply_tokens
    if longest > limit:
        context.progress.warn(
            f"a demonstration has a reply of {longest} tokens, which the model cannot repeat while "
            f"episode.reply_tokens is {limit}"
        )
