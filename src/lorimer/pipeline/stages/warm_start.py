"""The optional warm-start stage: supervised learning from oracle solutions, or from a teacher model."""

from itertools import islice

from lorimer.core.errors import InputError, LorimerError, NonRetryableError
from lorimer.core.records import Batch
from lorimer.core.wording import format_count
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.episodes.assignments import WARM_START, plan_training_groups
from lorimer.pipeline.loop.trainers import keep_model, trainer_of
from lorimer.rollout.demonstrations import demonstrate_oracle
from lorimer.runs import outputs
from lorimer.store.ledger import WorkUnit


def warm_start(context: RunContext) -> None:
    if step := context.run.graph.warm_start:
        context.run.ledger.run_once(step, lambda: _imitate(context, step))


def _imitate(context: RunContext, step: WorkUnit) -> None:
    from lorimer.rollout.demonstrations import Teacher

    run, config, wanted = context.run, context.config, context.config.warm_start
    teacher = Teacher(wanted.teacher) if wanted.teacher.url else None
    if not (pool := [entry for entry in run.pool(0) if teacher or entry.verified]):
        raise InputError(
            "warm_start.demonstrations: no task has a solution to show; name a teacher, or set it to 0"
        )
    groups = list(islice(plan_training_groups(run, pool, 1, WARM_START), wanted.demonstrations))
    with context.progress.phase("warm start", "imitation", len(groups)) as advance:
        played = context.rollouts(context.checkpoints.tokenizer).run(
            groups, demonstrator=teacher or demonstrate_oracle, journal=run.open_journal(step, "all")
        )
        passed = [episode for episode in played.episodes if episode.passed]
        if teacher and not passed:
            raise LorimerError(f"the teacher passed none of its {len(groups)} episodes")
        run.save_batch(key := step / outputs.DEMONSTRATIONS, Batch(groups=[[episode] for episode in passed]))
        plain = {"learning_rate": wanted.learning_rate, "algorithm": "grpo"}  # no value head
        with trainer_of(
            context, context.checkpoints.key(run.graph.checkpoints[0]), config.train.model_copy(update=plain)
        ) as worker:
            for number, start in enumerate(range(0, len(passed), wanted.batch_size), 1):
                update = worker.imitate(key, start, start + wanted.batch_size)
                if update.skipped:
                    raise NonRetryableError(
                        "the warm start's loss is not finite; lower warm_start.learning_rate"
                    )
                run.save(step / outputs.update_name(number), update)
                for _ in passed[start : start + wanted.batch_size]:
                    advance()
            run.own_files.protect_user_files(step / outputs.MODEL)
            keep_model(context, worker, step / outputs.MODEL)
    context.progress.say(f"warm start: learnt from {format_count(len(passed), 'demonstration')}")
    if played.dropped:
        context.progress.warn(f"warm start: {played.loss_notice}")
    if failed := len(played.episodes) - len(passed):
        cause = "the teacher did" if teacher else "typed as commands, their solutions do"
        context.progress.warn(
            f"{failed} of {len(groups)} demonstrations were left out: "
            f"{cause} not pass within an episode's limits"
        )
    longest = max((len(call.completion_token_ids) for one in passed for call in one.calls), default=0)
    if longest > config.episode.reply_tokens:
        context.progress.warn(
            f"a demonstration has a reply of {longest} tokens, which the model cannot repeat while "
            f"episode.reply_tokens is {config.episode.reply_tokens}"
        )
