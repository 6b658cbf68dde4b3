"""Which of a round's stored batches are learnt from after a restart.

The trainer goes back to a checkpoint and takes the same steps, so the versions that the later batches were
played with come back. If it cannot take the same steps, they are rolled back, and so are those batches.
"""

from lorimer.core.records import Document, Record
from lorimer.core.seeds import derive_seed
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.pipeline.loop import weight_sync
from lorimer.runs.run import Run
from lorimer.store.documents import load_if_exists
from lorimer.store.ledger import JOURNAL

_FILE = "rolled-back.json"


class Rollback(Record):
    """Up to `last_batch`, and in the first `slots` groups, these numbers mean weights that are gone."""

    first_version: int
    last_version: int
    last_batch: int
    slots: int


class Rollbacks(Document):
    rollbacks: list[Rollback]


class Replay:
    def __init__(self, run: Run, number: int, steps_done: int, has_state: bool) -> None:
        self._run, self._number, self._step = run, number, run.graph.step("train", number)
        self._recorded = [update.history for update in run.updates(self._step)]
        self._history = (
            self._recorded[steps_done - 1]
            if 0 < steps_done <= len(self._recorded)
            else derive_seed(has_state)
        )
        self._rollbacks = (
            found.rollbacks if (found := load_if_exists(run.store, self._step / _FILE, Rollbacks)) else []
        )

    def is_rolled_back(self, at: int, sheet: BatchScores) -> bool:
        return any(
            (at <= one.last_batch or any(slot < one.slots for slot in sheet.slots))
            and one.first_version <= version <= one.last_version
            for one in self._rollbacks
            for version in sheet.versions
        )

    def took(self, at: int, was_learnt: bool) -> int:
        """Call it before storing the step's figures. Gives the step's `history`."""
        run, is_known = self._run, bool(self._history)
        self._history = derive_seed(self._history, was_learnt)
        if not is_known and was_learnt and at <= len(self._recorded):  # the checkpoint's figures were damaged
            self._history = self._recorded[at - 1]
        if at <= len(self._recorded) and self._recorded[at - 1] not in (0, self._history):
            # Servers that are still running have one of them, and play on with it until they get the next.
            ahead = (
                1 + run.config.train.max_staleness if weight_sync.find_announcement(run, self._number) else 0
            )
            first, last = (
                weight_sync.weight_version_after(run, self._number, one) for one in (at, len(self._recorded))
            )
            last_batch = run.batch_count(self._number) + ahead
            slots = last_batch * run.config.train.tasks_per_step if ahead else 0  # a slow one joins any batch
            self._rollbacks.append(
                Rollback(first_version=first, last_version=last, last_batch=last_batch, slots=slots)
            )
            run.save(self._step / _FILE, Rollbacks(rollbacks=self._rollbacks))
            if not ahead:
                for name in (JOURNAL, ".groups"):
                    run.store.remove(run.graph.step("rollout", self._number) / name)
            self._recorded = []
        return self._history
