"""The prepare stage checks the run's services and memory, builds its tasks, and evaluates the base model."""

from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.launch.trial import run_memory_trial
from lorimer.pipeline.stages.evaluate import evaluate_checkpoint
from lorimer.pipeline.stages.inherit import inherit
from lorimer.pipeline.task_pool.seed_tasks import build_first_pool
from lorimer.reward.judge.checks import check_judge
from lorimer.runs.run import configured_tracking_uri


def prepare(context: RunContext) -> None:
    run = context.run
    _check_services(context)

    if not run.ledger.is_done(run.graph.tasks):
        # Until a unit is done, the user can start again in the same folder with any other settings.
        if run.file.goal == "train":
            run_memory_trial(context)

        harnesses = run.harnesses
        names = [*harnesses.train, *harnesses.held_out]
        notice = harnesses.space.describe_inactive_levels(names, context.config.episode.max_turns)
        if notice:
            context.progress.say(notice)
    run.ledger.run_once(run.graph.tasks, lambda: build_first_pool(context))
    inherit(context)

    base = run.graph.checkpoints[0]
    if base.scored_by in run.graph.units:  # a run that only synthesizes tasks evaluates nothing
        evaluate_checkpoint(context, base)


def _check_services(context: RunContext) -> None:
    """Try MLflow and the external models now, so that a wrong setting does not show hours later."""
    config = context.config
    graph = context.run.graph
    is_done = context.run.ledger.is_done

    if configured_tracking_uri(config):
        context.mlflow.check()

    has_episodes_left = not (is_done(graph.checkpoints[-1].scored_by) or is_done(graph.publish))
    if config.reward.judge.url and has_episodes_left:
        check_judge(config.reward.judge, context.run.judge_meter)

    if config.warm_start.teacher.url and graph.warm_start and not is_done(graph.warm_start):
        from lorimer.rollout.demonstrations import Teacher

        Teacher(config.warm_start.teacher).check()

    if config.writer.url and graph.rounds and not is_done(graph.tasks):
        from lorimer.synthesis.writers.model.backends import check_endpoint

        check_endpoint(config.writer, context.run.store)
