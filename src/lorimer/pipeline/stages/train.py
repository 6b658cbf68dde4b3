"""The train stage: learning from each batch, and handing the new weights to the model servers.

Every batch is stored, so a resumed run loads the newest checkpoint and learns again from the
batches after it. No episode is played twice.
"""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from lorimer.core.errors import InfrastructureError, LorimerError, NonRetryableError
from lorimer.core.records import StepMetrics
from lorimer.core.seeds import derive_seed
from lorimer.core.signals import terminated
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.inference.weight_sync import WeightSyncClient
from lorimer.pipeline.context.model_servers import resolve_endpoint
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.loop import weight_sync
from lorimer.pipeline.loop.flat_rewards import check_rewards_vary
from lorimer.pipeline.loop.peers import Peers, live_key
from lorimer.pipeline.loop.replay import Replay
from lorimer.pipeline.loop.trainers import keep_model, trainer_of
from lorimer.runs import outputs
from lorimer.training.brief import STATE_INDEX

if TYPE_CHECKING:
    from lorimer.training.worker import Worker

_STATE = "state"
_CHECKPOINT = "checkpoint-"
_MOST_SKIPPED = 3


def train(context: RunContext, number: int, check: Callable[[], None] = lambda: None) -> None:
    """Beside a rollout stage, which hands it batches through the store. `check` may raise, to stop it."""
    run, step, peers = context.run, context.run.graph.step("train", number), Peers(context.run, number)
    if run.ledger.is_done(step):
        return
    run.ledger.begin(step)
    run.store.remove(live_key(number, weight_sync.SENDING))  # that of a trainer which was killed

    def has_batch(at: int) -> bool:
        check()
        learner.deliver()
        return run.store.exists(run.batch_key(number, at)) and run.ledger.has_begun(
            run.graph.step("rollout", number)
        )

    with learning(context, number, check) as learner:
        while (at := learner.steps_done + 1) <= run.last_step(number):
            started = time.monotonic()
            peers.wait("rollout", partial(has_batch, at))
            learner.learn(time.monotonic() - started)
        learner.finish()


def train_when_fed(context: RunContext, number: int) -> None:
    """A trainer that started first could take the only GPU, and wait for ever for a batch."""
    run = context.run
    run.ledger.check_inputs(run.graph.step("train", number))
    has_ended = partial(run.ledger.is_done, run.graph.step("rollout", number))
    is_fed = has_ended if context.config.train.takes_turns else lambda: run.batch_count(number) > 0
    Peers(run, number).wait("rollout", is_fed)
    train(context, number)


@contextmanager
def learning(
    context: RunContext, number: int, check: Callable[[], None] = lambda: None
) -> Iterator["Learner"]:
    settings, start = context.config.train, context.checkpoints.key(context.run.graph.checkpoint_after(0))
    reference = start if settings.kl and not settings.lora_rank else None
    with trainer_of(
        context, weight_sync.key_of_model_to_train(context, number), settings, reference, check
    ) as worker:
        learner = Learner(context, number, worker)
        try:
            yield learner
        except KeyboardInterrupt:
            if terminated.is_set():
                with suppress(LorimerError, OSError):
                    learner.save_if_idle()
            raise


class Learner:
    def __init__(self, context: RunContext, number: int, worker: "Worker") -> None:
        run = context.run
        self.worker, self._context, self._number, self._step = (
            worker,
            context,
            number,
            run.graph.step("train", number),
        )
        self._earlier_state = run.graph.step("train", number - 1) / _STATE if number > 1 else None
        saved = [int(key.rpartition("-")[2]) for key in self._keys(_CHECKPOINT) if self._is_whole(key)]
        self.steps_done = max((at for at in saved if at <= run.batch_count(number)), default=0)
        self._sending_seconds, self._skipped, self._is_idle = 0.0, 0, True
        state = self._step / f"{_CHECKPOINT}{self.steps_done}" if self.steps_done else self._earlier_state
        if self._is_whole(last := self._step / _STATE) and run.batch_count(number) == run.last_step(number):
            state, self.steps_done = last, run.last_step(number)
        self._saved = self.steps_done
        self._replay = Replay(run, number, self.steps_done, bool(state and self._is_whole(state)))
        if state and self._is_whole(state):
            worker.load_state(state)
        elif state and context.config.train.lora_rank:
            raise NonRetryableError(
                f"{run.store.locate(state)} is gone; to go on from this run's model, set continue_from"
            )
        elif state:
            context.progress.warn(f"{run.store.locate(state)} is gone, so the optimizer starts afresh")
        if number == 1:
            context.progress.say(f"training by {worker.describe()}")

    @property
    def version(self) -> int:
        return weight_sync.weight_version_after(self._context.run, self._number, self.steps_done)

    def deliver(self) -> None:
        """Unless the servers have these weights or newer ones, or they are too old for the next batch."""
        run, number, settings = self._context.run, self._number, self._context.config.train
        cue = weight_sync.find_announcement(run, number)
        if cue is None or self.steps_done <= weight_sync.count_synced_steps(run, number, cue):
            return
        if not self.steps_done + settings.max_staleness >= run.batch_count(number) < settings.steps:
            return
        started, self._is_idle = time.monotonic(), False
        with weight_sync.sync_in_progress(run, number):
            if weight_sync.find_announcement(run, number) != cue:
                return
            problem: str | None = "the trainer failed while sending them"
            try:
                problem = self._send(WeightSyncClient(cue.url, resolve_endpoint(run, cue.url).key))
            finally:
                if problem:
                    weight_sync.report_server_failure(
                        run, number, cue, f"the new weights did not arrive: {problem}"
                    )
            if not problem:
                run.save(
                    live_key(number, "delivery"), weight_sync.SyncReceipt(cue=cue.id, steps=self.steps_done)
                )
        self._sending_seconds += time.monotonic() - started
        self._is_idle = True

    def learn(self, seconds_since_last: float = 0) -> None:
        context, config, at = self._context, self._context.config, self.steps_done + 1
        batch = context.run.load_scores(key := context.run.batch_key(self._number, at))
        label = f"round {self._number}, step {at}/{config.train.steps}"
        shuffle = derive_seed(config.seed, "control", label) if config.train.shuffle_advantages else None
        times = {
            "sending_seconds": self._sending_seconds,
            "waiting_seconds": seconds_since_last - self._sending_seconds,
        }
        with context.progress.phase(f"{label}: update", "update", len(batch.episodes) + len(batch.lost)):
            self._is_idle, is_dead = False, self._replay.is_rolled_back(at, batch)
            update = (
                StepMetrics(discarded=True) if is_dead else self.worker.reinforce(key, self.version, shuffle)
            )
            history = self._replay.took(at, not update.discarded)
            context.run.save(
                self._step / outputs.update_name(at),
                update := update.model_copy(update=times | {"history": history}),
            )
            self.steps_done, self._sending_seconds, self._is_idle = at, 0.0, True
            self._check_finite(update, label)
            if at % config.train.checkpoint_steps == 0 and at < config.train.steps:
                self.deliver()
                self._save()
        context.mlflow.try_sync()
        if update.discarded:
            cause = (
                "it was played with weights that have been rolled back" if is_dead else "its file was damaged"
            )
            context.progress.warn(f"{label}: the batch is discarded, because {cause}")
        else:
            context.progress.say(f"{label}: {_in_words(batch, update)}")
        check_rewards_vary(context.run, self._number, at)

    def save_if_idle(self) -> None:
        """In the middle of a step, its weights are of neither version."""
        if self._is_idle and self.steps_done > self._saved:
            self._context.progress.say(f"saving a checkpoint after step {self.steps_done}")
            self._save()
            self.worker.wait()

    def _save(self) -> None:
        self._is_idle, checkpoint = False, self._step / f"{_CHECKPOINT}{self.steps_done}"
        self.worker.wait()
        older = [one for one in self._keys(_CHECKPOINT) if one != checkpoint]
        for key in (checkpoint, *older):
            self._context.run.own_files.protect_user_files(key)
        self.worker.save_state(checkpoint, older)
        self._saved, self._is_idle = self.steps_done, True

    def finish(self) -> None:
        context = self._context
        self._is_idle = False
        for name in (_STATE, outputs.MODEL, outputs.ADAPTER):
            context.run.own_files.protect_user_files(self._step / name)
        if not self._is_whole(self._step / _STATE):
            self.worker.save_state(self._step / _STATE, [])
        keep_model(context, self.worker, self._step / outputs.MODEL)
        if context.config.train.lora_rank:
            self.worker.save_adapter(self._step / outputs.ADAPTER)
        self.worker.wait()
        if not any(update.tokens_computed for update in context.run.updates(self._step)):
            context.progress.warn(
                f"round {self._number} taught nothing: within each group, every episode got the same reward. "
                "If none passed, try a warm start, easier tasks, or higher limits under [episode]"
            )
        context.run.ledger.finish(self._step)
        # A state is three times the size of the model, and only the newest is of use.
        for key in [
            *self._keys(_CHECKPOINT),
            *self._keys(f"{outputs.ADAPTER}-"),
            *filter(None, [self._earlier_state]),
        ]:
            context.run.own_files.clear(key)

    def _send(self, control: WeightSyncClient) -> str | None:
        """Gives why the servers did not take them."""
        context = self._context
        if not context.config.train.lora_rank:
            return self.worker.send_model(
                control.url, control.key, self.version, context.config.engine.is_vllm
            )
        older, key = self._keys(f"{outputs.ADAPTER}-"), self._step / f"{outputs.ADAPTER}-{self.steps_done}"
        self.worker.save_adapter(key)
        changes = {"adapter": context.checkpoints.location(key), "version": self.version, "keeps_model": True}
        try:
            control.load(weight_sync.initial_weights(context, self._number).model_copy(update=changes))
        except InfrastructureError as error:
            return str(error)
        for one in set(older) - {key}:
            context.run.own_files.clear(one)
        return None

    def _check_finite(self, update: StepMetrics, label: str) -> None:
        self._skipped = (
            self._skipped + 1 if update.skipped else 0 if update.tokens_computed else self._skipped
        )
        if self._skipped == _MOST_SKIPPED:
            raise NonRetryableError(
                f"{label}: the loss or its gradient was not finite {_MOST_SKIPPED} times in a row. "
                "None of those steps was taken; try a lower train.learning_rate, or float32"
            )
        if update.skipped:
            self._context.progress.warn(f"{label} was skipped: its loss or gradient was not finite")

    def _is_whole(self, key: str) -> bool:
        return self._context.run.store.exists(f"{key}/{STATE_INDEX}")

    def _keys(self, prefix: str) -> list[str]:
        """Return the step's folders whose names are this prefix and a number."""
        names = self._context.run.store.names(self._step.key)
        return [self._step / name for name in names if re.fullmatch(rf"{prefix}\d+", name)]


def _in_words(batch: BatchScores, update: StepMetrics) -> str:
    passed = sum(episode.passed for episode in batch.episodes)
    sampling = batch.sampling_seconds / (batch.sampling_seconds + batch.sandbox_seconds or 1)
    times = f"rollout {batch.seconds:.0f} s ({sampling:.0%} sampling), update {update.seconds:.0f} s"
    waits = {"sending": update.sending_seconds, "waiting": update.waiting_seconds}
    times += "".join(f", {name} {seconds:.0f} s" for name, seconds in waits.items() if seconds >= 0.5)
    flat = f"{update.flat_groups} of {len(batch.groups)} groups flat"
    if batch.truncated_rate:
        flat += f", {batch.truncated_rate:.0%} of replies truncated"
    return f"{passed} of {len(batch.episodes)} passed, {flat}; {times}"
