"""Finished trials as small files, so that a question can be answered in parts, or again without its runs."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from experiments.question import Question
from experiments.trials import ExamTasks, Trial, name_of_run
from lorimer.core.records import Document
from lorimer.store.documents import load_if_exists, save
from lorimer.store.folder import FolderStore


class _Entry(Document):
    trial: Trial


class KeptTrials:
    def __init__(
        self, folder: Path, question: Question, overrides: list[str], tasks: ExamTasks | None
    ) -> None:
        self._store, self._question, self._overrides = FolderStore(str(folder)), question, overrides
        exam = f"{question.exams} {question.shares_warm_start} {tasks and tasks.digests}"
        self._exam = hashlib.sha256(exam.encode()).hexdigest()[:6]

    def finished(self, seeds: Sequence[int]) -> dict[tuple[str, int], Trial]:
        """Arms that share a warm start count only together: another machine would make another."""
        trials: dict[tuple[str, int], Trial] = {}
        for seed in seeds:
            entries = {
                arm: load_if_exists(self._store, self._key(arm, seed), _Entry) for arm in self._question.arms
            }
            if all(entries.values()) or not self._question.shares_warm_start:
                trials |= {(arm, seed): entry.trial for arm, entry in entries.items() if entry}
        return trials

    def add(self, arm: str, seed: int, trial: Trial) -> None:
        save(self._store, self._key(arm, seed), _Entry(trial=trial), indent=None)

    def _key(self, arm: str, seed: int) -> str:
        return f"{arm}-{name_of_run(self._question.settings(arm, seed, self._overrides))}-{self._exam}.json"
