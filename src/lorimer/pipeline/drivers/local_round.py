"""A round's rollout and train stages on one machine."""

import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

from lorimer.core.errors import UpstreamStageError
from lorimer.core.progress import Progress
from lorimer.pipeline.context.engines import InProcessEngine
from lorimer.pipeline.context.run_context import RunContext, build_context
from lorimer.pipeline.episodes.assignments import plan_step_groups
from lorimer.pipeline.loop.limits import cut_off_if_limit_reached
from lorimer.pipeline.loop.peers import Peers, live_key
from lorimer.pipeline.stages.rollout import finish_rollout, lead
from lorimer.pipeline.stages.train import learning, train
from lorimer.store.ledger import JOURNAL


def rollout_and_train(context: RunContext, number: int) -> None:
    run = context.run
    steps = [run.graph.step("rollout", number), run.graph.step("train", number)]
    if all(map(run.ledger.is_done, steps)):
        return
    for step in steps:
        run.ledger.begin(step)
    (_side_by_side if not isinstance(context.engine, InProcessEngine) else _in_turn)(context, number)


def _in_turn(context: RunContext, number: int) -> None:
    """On one copy of the model, in this process."""
    from lorimer.rollout.samplers import EmbeddedSampler

    run, settings, step = context.run, context.config.train, context.run.graph.step("rollout", number)
    with learning(context, number) as learner:
        while (at := learner.steps_done + 1) <= run.last_step(number):
            if at > run.batch_count(number):
                label = f"round {number}, step {at}/{settings.steps}: rollout"
                groups = plan_step_groups(run, number, at)
                rollouts = context.rollouts(EmbeddedSampler(learner.worker.policy, learner.version))
                journal = run.open_journal(step, f"step-{at}")
                with context.progress.phase(label, "rollout", journal.count_missing(groups)) as advance:
                    batch = rollouts.run(groups, advance, journal=journal)
                if batch.dropped:
                    context.progress.warn(f"{label}: {batch.loss_notice}")
                if batch.caught_notice:
                    context.progress.warn(f"{label}: {batch.caught_notice}")
                slots = list(range((at - 1) * len(groups), at * len(groups)))
                cut_off_if_limit_reached(run, number, at, context.progress)
                run.save_batch(run.batch_key(number, at), batch.model_copy(update={"slots": slots}))
                run.store.remove(step / JOURNAL)
            learner.learn()
        finish_rollout(context, number)
        learner.finish()


def _side_by_side(context: RunContext, number: int) -> None:
    """As on a cluster. The servers and the trainer are other processes, so threads can wait on them."""
    peers, stopped = Peers(context.run, number), threading.Event()
    context.run.store.remove(live_key(number))

    def check() -> None:
        if stopped.is_set():
            raise CancelledError

    def learn() -> None:
        with peers.heartbeat("train"):
            train(build_context(context.run, _WordsOnly(context.progress)), number, check)

    with ThreadPoolExecutor(1, "train") as pool, peers.heartbeat("rollout"):
        learnt = pool.submit(learn)
        try:
            lead(context, number, workers=1)
            finish_rollout(context, number)
            learnt.result()
        except UpstreamStageError:
            learnt.result()  # the trainer's own error says more
            raise
        finally:
            stopped.set()


class _WordsOnly(Progress):
    """A terminal has room for one bar."""

    def __init__(self, progress: Progress) -> None:
        self.say, self.warn = progress.say, progress.warn  # type: ignore[method-assign]
