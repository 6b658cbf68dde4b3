"""This module opens a run or an evaluation's folder, and offers what regrading needs of either."""

from typing import Protocol

from lorimer.api.evaluation.reward_inputs import REWARD_INPUTS, RewardInputs, TaskFacts
from lorimer.core.progress import Progress
from lorimer.core.records.tasks import PoolTask
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.evaluation.scored_checkpoint import StoredEvaluation
from lorimer.export.episodes import BatchSource
from lorimer.reward.settings import RewardConfig
from lorimer.runs import outputs
from lorimer.runs.run import Run
from lorimer.store.base import Store
from lorimer.store.documents import load_if_exists
from lorimer.store.locations import make_absolute

_UNKNOWN_TASK = TaskFacts(metadata={}, instruction="", has_tests=True)


class StoredWork(Protocol):
    """StoredWork is a run or an evaluation. `reward` is the one that scored its episodes."""

    reward: RewardConfig
    reward_description: str

    def load_scores(self, batch_key: str) -> BatchScores: ...

    def find_task(self, batch: BatchSource, name: str) -> TaskFacts: ...


def open_stored_work(store: Store, progress: Progress) -> StoredWork:
    evaluation = load_if_exists(store, outputs.EVALUATION, StoredEvaluation)
    if evaluation:
        return _Evaluation(store, evaluation, progress)
    return _Run(Run(store), progress)


class _Run:
    def __init__(self, run: Run, progress: Progress) -> None:
        self.reward = run.reward_config
        self.reward_description = run.file.reward_description
        self._run = run
        self._pool_round: int | None = None
        self._pool: dict[str, PoolTask] = {}
        if not run.ledger.is_done(run.graph.publish):
            progress.say("the run is not finished, so episodes that are not yet in a batch are left out")

    def load_scores(self, batch_key: str) -> BatchScores:
        return self._run.load_scores(batch_key)

    def find_task(self, batch: BatchSource, name: str) -> TaskFacts:
        round_number = batch.round or 0  # An evaluation has no round.
        if round_number != self._pool_round:
            self._pool = {entry.name: entry for entry in self._load_pool(round_number)}
            self._pool_round = round_number
        return TaskFacts.from_task(self._run.task(self._pool[name]))

    def _load_pool(self, round_number: int) -> list[PoolTask]:
        if round_number:
            return self._run.load_pool(round_number)
        return self._run.load_split().held_out


class _Evaluation:
    def __init__(self, store: Store, evaluation: StoredEvaluation, progress: Progress) -> None:
        self._scores = evaluation.scores
        self._inputs = load_if_exists(store, REWARD_INPUTS, RewardInputs)
        reward = self._inputs.reward if self._inputs else RewardConfig()
        self.reward = reward.with_function_in(make_absolute(store.locate(outputs.REWARD)))
        self.reward_description = evaluation.reward
        if self._inputs is None:
            progress.warn(
                "this evaluation did not store its tasks, so `task` and `prompt` are empty in its episodes; "
                "a new evaluation stores them"
            )

    def load_scores(self, batch_key: str) -> BatchScores:
        return self._scores

    def find_task(self, batch: BatchSource, name: str) -> TaskFacts:
        return self._inputs.tasks[name] if self._inputs else _UNKNOWN_TASK
