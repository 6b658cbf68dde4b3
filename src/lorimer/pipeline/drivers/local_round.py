"""This module runs a round's rollout and train stages together, on one machine.

Both ways use the rollout loop and the training loop that a cluster uses. With one copy of the model, the two
loops take turns. With model servers, they run side by side.
"""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

from lorimer.core.errors import UpstreamStageError
from lorimer.core.progress import Progress
from lorimer.pipeline.context.engines import InProcessEngine
from lorimer.pipeline.context.model_servers import ModelServers
from lorimer.pipeline.context.run_context import RunContext, build_context
from lorimer.pipeline.devices import shares_gpus
from lorimer.pipeline.loop.peers import Peers, live_key
from lorimer.pipeline.loop.weight_feed import SharedWeights
from lorimer.pipeline.loop.weight_sync import initial_weights
from lorimer.pipeline.stages.rollout import finish_rollout, lead_rollouts
from lorimer.pipeline.stages.train import in_process_training, train


def rollout_and_train(context: RunContext, round_number: int) -> None:
    run = context.run
    units = [run.graph.unit("rollout", round_number), run.graph.unit("train", round_number)]
    if all(run.ledger.is_done(unit) for unit in units):
        return
    for unit in units:
        run.ledger.begin(unit)

    if isinstance(context.engine, InProcessEngine):
        _take_turns(context, round_number)
    else:
        _run_side_by_side(context, round_number)


def _take_turns(context: RunContext, round_number: int) -> None:
    """Sample each batch from the trainer's own model, when the trainer asks for it. This is on-policy."""
    from lorimer.pipeline.loop.rollout_loop import RolloutLoop
    from lorimer.rollout.samplers import EmbeddedSampler

    rollout_loop = RolloutLoop(context, round_number, SharedWeights())
    with in_process_training(context, round_number) as trainer:

        def sample_batch(step: int) -> None:
            label = f"round {round_number}, step {step}/{context.config.train.steps}: rollout"
            rollout_loop.make_batches(EmbeddedSampler(trainer.policy, trainer.weight_version), label, step)

        trainer.run(sample_batch)
        finish_rollout(context, round_number)
        trainer.finish()


def _run_side_by_side(context: RunContext, round_number: int) -> None:
    """Run each stage in a thread. The servers and the trainer's ranks are processes, so these mostly wait."""
    peers = Peers(context.run, round_number)
    stopped = threading.Event()
    interrupted = threading.Event()
    context.run.store.remove(live_key(round_number))

    # vLLM sizes its cache by the memory that is free as it starts, and fails if that changes meanwhile.
    has_batches_to_sample = context.run.batch_count(round_number) < context.run.last_step(round_number)
    if has_batches_to_sample and shares_gpus(context.config):
        assert isinstance(context.engine, ModelServers)
        context.engine.start(initial_weights(context, round_number))

    def raise_if_stopped() -> None:
        if stopped.is_set():
            raise UpstreamStageError("the rollout stage has stopped")  # The train stage saves at this.
        if interrupted.is_set():
            interrupted.clear()
            raise KeyboardInterrupt

    def run_train_stage() -> None:
        with peers.heartbeat("train"):
            train(build_context(context.run, _MessagesOnly(context.progress)), round_number, raise_if_stopped)

    with ThreadPoolExecutor(1, "train") as pool, peers.heartbeat("rollout"):
        training = pool.submit(run_train_stage)
        try:
            lead_rollouts(context, round_number, workers=1)
            finish_rollout(context, round_number)
            training.result()
        except UpstreamStageError:
            training.result()  # the trainer's own error says more
            raise
        except KeyboardInterrupt:
            interrupted.set()  # a signal reaches only this thread, and the train stage saves at it
            wait([training])
            raise
        finally:
            stopped.set()


class _MessagesOnly(Progress):
    """This passes on messages but shows no progress bar, because a terminal has room for only one."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def say(self, message: str) -> None:
        self._progress.say(message)

    def warn(self, message: str) -> None:
        self._progress.warn(message)
