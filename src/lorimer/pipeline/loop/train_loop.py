"""This module holds the loop that trains on a round's batches, in this process or in each torchrun rank.

Every rank runs the whole loop, so that all take part in each update, save and weight sync. Rank 0 alone
decides what comes next from the store, and writes the records. `Ranks.run_on_first` marks those places.

Every batch is stored, so a resumed run loads the newest saved state and learns again from the batches after
it. No episode is run twice.
"""

import random
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from lorimer.core.errors import NonRetryableError
from lorimer.core.records.steps import StepMetrics
from lorimer.core.seeds import derive_seed
from lorimer.core.signals import postpone_ctrl_c
from lorimer.core.wording import format_count
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.formatting import describe_scores
from lorimer.metrics.trainer import record_step
from lorimer.pipeline.context.run_context import RunContext
from lorimer.pipeline.loop import weight_sync
from lorimer.pipeline.loop.flat_rewards import check_rewards_vary
from lorimer.pipeline.loop.peers import Peers, live_key
from lorimer.pipeline.loop.replay import Replay
from lorimer.pipeline.loop.stored_routing import count_lost_routing, remove_routing
from lorimer.runs import outputs
from lorimer.runs.continuation.newest_checkpoint import find_numbered_folders
from lorimer.runs.outputs import FINAL_STATE, INTERIM_STATE
from lorimer.training.checkpoints import STATE_INDEX

if TYPE_CHECKING:
    from lorimer.training.trainer import Trainer

# A stage that is being stopped leaves this file for its ranks, and rank 0 removes it when it starts to save.
STOP_REQUEST = "stop-request"
STOPPING_NOTICE = "stopping once the trainer has saved its last step; press Ctrl-C again to stop now"

_MAX_SKIPPED_STEPS = 3


class TrainLoop:
    """A TrainLoop takes one step for each of a round's batches. Creating it resumes from any saved state.

    `on_step` is called on rank 0 after each step, with the number of episodes in its batch.
    """

    _replay: Replay  # on rank 0 only

    def __init__(
        self, context: RunContext, round_number: int, trainer: "Trainer", on_step: Callable[[int], None]
    ) -> None:
        from lorimer.pipeline.loop.weight_publisher import WeightPublisher
        from lorimer.training.checkpoints.state import TrainerState

        self.policy = trainer.policy
        self._context = context
        self._run = context.run
        self._round = round_number
        self._unit = context.run.graph.unit("train", round_number)
        self._trainer = trainer
        self._ranks = trainer.ranks
        self._on_step = on_step
        self._state = TrainerState(trainer, context.run.store)
        self._publisher = WeightPublisher(context, round_number, trainer)

        self._skipped_in_a_row = 0
        self._has_warned_of_routing = False
        self._sending_seconds = 0.0  # since the last step
        self._waiting_seconds = 0.0
        self._is_between_steps = True

        self.steps_done, state_key = self._ranks.run_on_first(self._find_resume_point)
        self._steps_saved = self.steps_done
        if state_key:
            is_inherited = round_number == 1 and self.steps_done == 0
            with_optimizer = not is_inherited or self._run.load_inheritance().keeps_optimizer
            self._state.load(state_key, with_optimizer)
        if round_number == 1:
            context.progress.say(f"training by {trainer.describe()}")

    @property
    def weight_version(self) -> int:
        return weight_sync.weight_version_after(self._run, self._round, self.steps_done)

    def run(self, wait_for_batch: Callable[[int], None]) -> None:
        """Take the steps that are left. `wait_for_batch(step)` returns once that batch is in the store."""
        while self.steps_done < self._ranks.run_on_first(lambda: self._run.last_step(self._round)):
            wait_for_batch(self.steps_done + 1)
            with postpone_ctrl_c(self._announce_stop):
                self.train_step()

    def run_beside_rollouts(self) -> None:
        """Train a whole round on batches from a rollout stage, and send its model servers the weights."""
        self._publisher.start_checking(self.steps_done)
        try:
            self.run(self._poll_for_batch)
        except _StopRequested:
            self.save_if_between_steps()
        else:
            self.finish()

    def train_step(self) -> None:
        """Learn from the next batch, record the step, and save the state if that is due."""
        settings = self._trainer.settings
        step = self.steps_done + 1
        label = f"round {self._round}, step {step}/{settings.steps}"
        scores = self._run.load_scores(self._run.batch_key(self._round, step))

        with self._context.progress.phase(
            f"{label}: update", "update", len(scores.episodes) + len(scores.lost)
        ):
            self._is_between_steps = False
            is_rolled_back = self._ranks.run_on_first(lambda: self._replay.is_rolled_back(step, scores))
            metrics = StepMetrics(discarded=True) if is_rolled_back else self._update(step, label)
            if self._ranks.is_first:
                metrics = self._record_step(step, metrics)
            self.steps_done = step
            self._is_between_steps = True

            self._ranks.run_on_first(lambda: self._check_finite(metrics, label))
            if step % settings.checkpoint_steps == 0 and step < settings.steps:
                self.sync_weights()  # first, so that the rollouts need not wait for the save
                self._save_interim_state()

        self._ranks.run_on_first(lambda: self._report_step(label, scores, metrics, is_rolled_back))

    def sync_weights(self) -> None:
        """Send the model servers the current weights, if they need them."""
        started = time.monotonic()
        self._is_between_steps = False
        if self._publisher.publish_if_needed(self.steps_done):
            self._sending_seconds += time.monotonic() - started
        self._is_between_steps = True

    def save_if_between_steps(self) -> None:
        """Save the state, unless a step is under way and has left the weights half updated."""
        if self._is_between_steps and self.steps_done > self._steps_saved:
            self._context.progress.say(f"saving a checkpoint after step {self.steps_done}")
            self._save_interim_state()
        self.wait_for_upload()

    def wait_for_upload(self) -> None:
        self._state.wait_for_upload()

    def finish(self) -> None:
        """Save the round's state, model and any adapter, and return once they are in the store."""
        from lorimer.training.checkpoints.model_files import save_model

        def prepare_outputs() -> bool:
            for name in (FINAL_STATE, outputs.MODEL, outputs.ADAPTER):
                self._run.own_files.protect_user_files(self._unit / name)
            return self._is_complete(self._unit / FINAL_STATE)

        with postpone_ctrl_c(self._announce_stop):
            self._is_between_steps = False
            has_final_state = self._ranks.run_on_first(prepare_outputs)
            if not has_final_state:
                self._state.save(self._unit / FINAL_STATE)
        save_model(self._trainer, self._run.store, self._unit / outputs.MODEL)
        if self._trainer.settings.lora_rank:
            self._publisher.save_adapter(self._unit / outputs.ADAPTER)
        self.wait_for_upload()

    def _announce_stop(self) -> None:
        self._context.progress.say(STOPPING_NOTICE)

    def _find_resume_point(self) -> tuple[int, str | None]:
        """Return how many of the round's steps are done, and the key of the state to load, if any."""
        run = self._run
        steps_done, key = self._find_newest_state()
        has_state = key is not None and self._is_complete(key)
        self._replay = Replay(run, self._round, steps_done, has_state)
        if key is None or has_state:
            return steps_done, key

        # An adapter's weights are in the state. A full fine-tune has them in the model too.
        if self._trainer.settings.lora_rank:
            raise NonRetryableError(
                f"{run.store.locate(key)} is gone; to go on from this run's model, set continue_from"
            )
        self._context.progress.warn(f"{run.store.locate(key)} is gone, so the optimizer starts afresh")
        return steps_done, None

    def _find_newest_state(self) -> tuple[int, str | None]:
        run = self._run
        batch_count = run.batch_count(self._round)
        if self._is_complete(self._unit / FINAL_STATE) and batch_count == run.last_step(self._round):
            return batch_count, self._unit / FINAL_STATE

        interim_states = find_numbered_folders(run, self._unit, INTERIM_STATE)
        for step, key in sorted(interim_states.items(), reverse=True):
            if 0 < step <= batch_count and self._is_complete(key):
                return step, key

        unit = weight_sync.find_unit_to_train_on(run, self._round)
        return 0, unit / FINAL_STATE if unit else None

    def _poll_for_batch(self, step: int) -> None:
        """Wait for the rollout stage to store a batch, and meanwhile keep its servers' weights current."""
        run = self._run
        rollout = run.graph.unit("rollout", self._round)
        poll_seconds = Peers(run, self._round).poll_seconds

        def has_batch() -> bool:
            return run.store.exists(run.batch_key(self._round, step)) and run.ledger.has_begun(rollout)

        started = time.monotonic()
        sending_before = self._sending_seconds
        while True:
            if self._ranks.run_on_first(self._take_stop_request):
                raise _StopRequested
            self.sync_weights()
            if self._ranks.run_on_first(has_batch):
                break
            time.sleep(poll_seconds)
        self._waiting_seconds = time.monotonic() - started - (self._sending_seconds - sending_before)

    def _take_stop_request(self) -> bool:
        key = live_key(self._round, STOP_REQUEST)
        if not self._run.store.exists(key):
            return False
        self._run.store.remove(key)
        return True

    def _update(self, step: int, label: str) -> StepMetrics:
        config = self._context.config
        batch = self._run.load_tokens(self._run.batch_key(self._round, step))
        if not batch.groups:  # recovery has emptied a damaged batch
            return StepMetrics(discarded=True)
        shuffle = None
        if config.train.shuffle_advantages:
            shuffle = random.Random(derive_seed(config.seed, "control", label))
        return self._trainer.train_on_batch(batch, config.episode.temperature, self.weight_version, shuffle)

    def _record_step(self, step: int, metrics: StepMetrics) -> StepMetrics:
        additions = {
            "history": self._replay.record_step(step, was_learnt=not metrics.discarded),
            "sending_seconds": self._sending_seconds,
            "waiting_seconds": self._waiting_seconds,
        }
        metrics = self._publisher.record_step(metrics).model_copy(update=additions)
        self._run.save(self._unit / outputs.update_name(step), metrics)
        self._sending_seconds = 0.0
        return metrics

    def _check_finite(self, metrics: StepMetrics, label: str) -> None:
        if not metrics.skipped:
            if metrics.tokens_computed:
                self._skipped_in_a_row = 0
            return

        self._skipped_in_a_row += 1
        if self._skipped_in_a_row == _MAX_SKIPPED_STEPS:
            raise NonRetryableError(
                f"{label}: the loss or its gradient was not finite {_MAX_SKIPPED_STEPS} times in a row. "
                "None of those steps was taken; try a lower train.learning_rate, or float32"
            )
        self._context.progress.warn(f"{label} was skipped: its loss or gradient was not finite")

    def _report_step(
        self, label: str, scores: BatchScores, metrics: StepMetrics, is_rolled_back: bool
    ) -> None:
        progress = self._context.progress
        self._on_step(len(scores.episodes))
        rewards = [episode.reward for episode in scores.episodes]
        record_step(self._round, self.weight_version, rewards, metrics)
        if is_rolled_back:
            progress.warn(f"{label}: the batch is discarded, because it was sampled with rolled-back weights")
        elif metrics.discarded:
            progress.warn(f"{label}: the batch is discarded, because its file was damaged")
        else:
            summary = _summarize_step(scores, metrics, self._run.config.reward.may_be_shaped)
            progress.say(f"{label}: {summary}")
        if self._trainer.expects_routing and metrics.tokens_computed:
            self._warn_if_routing_is_missing(label, metrics)
        check_rewards_vary(self._run, self._round, self.steps_done)

    def _warn_if_routing_is_missing(self, label: str, metrics: StepMetrics) -> None:
        lost = count_lost_routing(self._run, self._round, self.steps_done)
        if lost:
            self._context.progress.warn(
                f"{label}: the stored routing of {format_count(lost, 'episode')} is gone, so the trainer "
                "chose its own experts there"
            )
        if lost or metrics.replayed_rate or self._has_warned_of_routing:
            return
        self._has_warned_of_routing = True
        if self.policy.routers:
            cause = "the engine did not say which experts it chose (a model server's log says why)"
        else:
            cause = "this model's routers are of a kind that cannot be replayed"
        self._context.progress.warn(
            f"the trainer chooses its own experts, which can make training unstable, because {cause}; "
            "train.replay_routing=false silences this warning"
        )

    def _save_interim_state(self) -> None:
        key = self._unit / f"{INTERIM_STATE}-{self.steps_done}"

        def list_older_states() -> list[str]:
            keys = find_numbered_folders(self._run, self._unit, INTERIM_STATE).values()
            older_keys = [older_key for older_key in keys if older_key != key]
            for replaced_key in (key, *older_keys):
                self._run.own_files.protect_user_files(replaced_key)
            return older_keys

        self._is_between_steps = False
        self.wait_for_upload()
        if self._trainer.expects_routing:
            # The last state is now whole in the store, so no restart goes back beyond it.
            covered_steps = range(1, self._steps_saved + 1)
            self._ranks.run_on_first(lambda: remove_routing(self._run, self._round, covered_steps))
        self._state.save(key, replaces=self._ranks.run_on_first(list_older_states))
        self._steps_saved = self.steps_done
        self._is_between_steps = True

    def _is_complete(self, state_key: str) -> bool:
        return self._run.store.exists(f"{state_key}/{STATE_INDEX}")


class _StopRequested(Exception):
    pass


def _summarize_step(scores: BatchScores, metrics: StepMetrics, may_be_shaped: bool) -> str:
    results = [
        describe_scores(scores.episodes, may_be_shaped),
        f"{metrics.flat_groups} of {len(scores.groups)} groups flat",
    ]
    if scores.truncated_rate:
        results.append(f"{scores.truncated_rate:.0%} of replies truncated")
    if scores.cache_hit_rate is not None:
        results.append(f"{scores.cache_hit_rate:.0%} of prompt tokens cached")

    sampling_share = scores.sampling_seconds / (scores.sampling_seconds + scores.sandbox_seconds or 1)
    times = [
        f"rollout {scores.seconds:.0f} s ({sampling_share:.0%} sampling)",
        f"update {metrics.seconds:.0f} s",
    ]
    for name, seconds in (("sending", metrics.sending_seconds), ("waiting", metrics.waiting_seconds)):
        if seconds >= 0.5:
            times.append(f"{name} {seconds:.0f} s")
    summary = f"{', '.join(results)}; {', '.join(times)}"

    if metrics.weight_gap is not None:
        summary += f"; weight gap {metrics.weight_gap:.2g}"
    if metrics.update_confirmed is not None:
        summary += (
            ", last update confirmed" if metrics.update_confirmed else ", last update too small to tell"
        )
    return summary
