"""This module decides which of a round's stored batches the trainer may learn from after a restart.

A restarted trainer goes back to a saved state and takes the same steps again. That gives the same weights, so
the later batches, which were sampled with those weights, are still valid. If a step cannot be the same, for
instance because its batch was damaged, the weight versions from there on are rolled back. Every batch that
was sampled with one of them is discarded.

Each step's metrics store a `history`, a hash of what the steps up to it did, which shows such a difference.
"""

from lorimer.core.records import Document, Record
from lorimer.core.seeds import derive_seed
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.pipeline.loop import weight_sync
from lorimer.runs.run import Run
from lorimer.store.documents import load_if_exists
from lorimer.store.ledger import GROUPS, JOURNAL

_FILE = "rolled-back.json"
# Metrics that recovery has written in place of damaged ones have this history.
_UNKNOWN_HISTORY = 0


class Rollback(Record):
    """A Rollback is a range of weight versions whose weights are gone.

    The trainer gives the same numbers to new weights. So they mean the lost ones only in batches up to
    `last_batch`, and in the round's first `slots` groups.
    """

    first_version: int
    last_version: int
    last_batch: int
    slots: int

    def covers(self, step: int, scores: BatchScores) -> bool:
        began_before = step <= self.last_batch or any(slot < self.slots for slot in scores.slots)
        has_version = any(self.first_version <= version <= self.last_version for version in scores.versions)
        return began_before and has_version


class Rollbacks(Document):
    rollbacks: list[Rollback]


class Replay:
    """A Replay compares the steps that a trainer takes with those that an earlier trainer recorded."""

    def __init__(self, run: Run, round_number: int, steps_done: int, has_state: bool) -> None:
        self._run = run
        self._round = round_number
        unit = run.graph.unit("train", round_number)
        self._key = unit / _FILE

        self._recorded_histories = [metrics.history for metrics in run.load_step_metrics(unit)]
        if 0 < steps_done <= len(self._recorded_histories):
            self._history = self._recorded_histories[steps_done - 1]
        else:
            self._history = derive_seed(has_state)

        stored = load_if_exists(run.store, self._key, Rollbacks)
        self._rollbacks = stored.rollbacks if stored else []

    def is_rolled_back(self, step: int, scores: BatchScores) -> bool:
        """Return whether that step's batch was sampled with weights that are gone."""
        return any(rollback.covers(step, scores) for rollback in self._rollbacks)

    def record_step(self, step: int, was_learnt: bool) -> int:
        """Return the step's `history`, and roll back if it has changed. Call this before storing metrics."""
        was_unknown = self._history == _UNKNOWN_HISTORY
        self._history = derive_seed(self._history, was_learnt)
        if step > len(self._recorded_histories):
            return self._history

        recorded = self._recorded_histories[step - 1]
        if was_unknown and was_learnt:
            self._history = recorded
        elif recorded not in (_UNKNOWN_HISTORY, self._history):
            self._roll_back_from(step)
        return self._history

    def _roll_back_from(self, step: int) -> None:
        run = self._run
        settings = run.config.train
        last_batch = run.batch_count(self._round)
        slots = 0
        has_running_servers = weight_sync.find_announcement(run, self._round) is not None
        if has_running_servers:
            # They have one of the lost versions, and go on sampling with it until they get the next.
            last_batch += 1 + settings.max_staleness
            slots = last_batch * settings.tasks_per_step  # a slow group can join any later batch

        rollback = Rollback(
            first_version=weight_sync.weight_version_after(run, self._round, step),
            last_version=weight_sync.weight_version_after(run, self._round, len(self._recorded_histories)),
            last_batch=last_batch,
            slots=slots,
        )
        self._rollbacks.append(rollback)
        run.save(self._key, Rollbacks(rollbacks=self._rollbacks))
        self._recorded_histories = []

        if not has_running_servers:
            # Episodes that are not yet in a batch may have been sampled with the lost weights too.
            for name in (JOURNAL, GROUPS):
                run.store.remove(run.graph.unit("rollout", self._round) / name)
