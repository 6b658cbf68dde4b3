"""This module keeps an evaluation's output folder. It stores each episode as it ends, so as to resume."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from lorimer.api.argument_names import ArgumentNames
from lorimer.api.evaluation.reward_inputs import REWARD_INPUTS, RewardInputs
from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.core.records import Document
from lorimer.core.wording import format_count, format_list
from lorimer.evaluation.scored_checkpoint import StoredEvaluation
from lorimer.evaluation.summary import HarnessScore
from lorimer.report.page import write_evaluation_report
from lorimer.reward.function.code import RewardCode
from lorimer.reward.judge.meter import JudgeMeter
from lorimer.rollout.journal import Journal
from lorimer.runs import outputs
from lorimer.runs.own_files import OwnFiles
from lorimer.store.batches.index import BatchIndex, parts_folder
from lorimer.store.batches.writing import replace_parts
from lorimer.store.documents import load_if_exists, save, serialize
from lorimer.store.ledger import JOURNAL
from lorimer.store.locations import check_writable, make_absolute, open_store


class UnfinishedEvaluation(Document):
    """An unfinished evaluation records the conditions that its episodes ran under."""

    conditions: dict[str, str]
    """A hash of each condition, not its value, because an endpoint's address may hold a key."""


class EvaluationFolder:
    """An evaluation folder holds a journal while episodes run, and then the results and their report."""

    def __init__(self, location: str, names: ArgumentNames, progress: Progress) -> None:
        """Refuse a folder that cannot be written, or that holds anything but an unfinished evaluation."""
        self._store = open_store(location)
        self.judge_meter = JudgeMeter(self._store)
        self._location = location
        self._argument = f"{names.out} {location}"
        self._progress = progress
        self._load_unfinished()
        check_writable(make_absolute(location))

    @contextmanager
    def open_journal(self, conditions: Mapping[str, object]) -> Iterator[Journal]:
        """Lock the folder, and yield the journal of episodes that have run under the same conditions."""
        hashes = {name: _hash(value) for name, value in conditions.items()}
        with self._store.lock("eval"):
            earlier = self._load_unfinished()
            stored_episodes = len(self._store.names(JOURNAL))
            if earlier is None:
                self._store.remove(JOURNAL)
            elif stored_episodes:
                self._check_same_conditions(earlier.conditions, hashes)
                episodes = format_count(stored_episodes, "episode")
                self._progress.say(f"resuming {self._location}, which holds {episodes}")

            save(self._store, outputs.UNFINISHED, UnfinishedEvaluation(conditions=hashes))
            yield Journal(self._store, JOURNAL)

    def save_reward(self, inputs: RewardInputs, code: RewardCode | None) -> None:
        """Store the reward and the tasks' fields, so that the episodes can be regraded."""
        files = OwnFiles(self._store, self._progress)
        files.write(REWARD_INPUTS, serialize(inputs))
        if code:
            code.save(files.write, outputs.REWARD)

    def save(self, evaluation: StoredEvaluation, batch: BatchIndex, scores: list[HarnessScore]) -> str:
        """Replace the journal with the finished evaluation, and return where its report is."""
        files = OwnFiles(self._store, self._progress)
        index = replace_parts(self._store, parts_folder(outputs.EPISODES), batch)
        files.write(outputs.EPISODES, serialize(index))
        files.write(outputs.SUMMARY, serialize(outputs.Summary(evaluations=scores), indent=1))
        files.write(outputs.EVALUATION, serialize(evaluation))
        write_evaluation_report(self._store, self._progress)

        self._store.remove(outputs.UNFINISHED)
        self._store.remove(JOURNAL)
        return self._store.locate(outputs.REPORT)

    def _load_unfinished(self) -> UnfinishedEvaluation | None:
        """Return None for an empty folder. Refuse one that holds other files."""
        if not self._store.names():
            return None
        unfinished = load_if_exists(self._store, outputs.UNFINISHED, UnfinishedEvaluation)
        if unfinished is None:
            raise InputError(f"{self._argument} holds files; choose an empty or new folder")
        return unfinished

    def _check_same_conditions(self, earlier: Mapping[str, str], current: Mapping[str, str]) -> None:
        changed = [name for name in earlier if name in current and current[name] != earlier[name]]
        if changed:
            raise InputError(
                f"{self._argument} holds an unfinished evaluation that differs in its "
                f"{format_list(changed)}; repeat that command, or choose another folder"
            )


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
