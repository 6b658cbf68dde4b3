"""This module saves finished trials, so that a question can be answered in parts, or without its runs."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from experiments.question import Question
from experiments.trials import EvaluationTasks, Trial, name_run
from lorimer.core.records import Document
from lorimer.store.documents import load_if_exists, save
from lorimer.store.folder import FolderStore


class _TrialFile(Document):
    trial: Trial


class SavedTrials:
    """SavedTrials is a folder with a small file for each trial, named after all that its scores depend on."""

    def __init__(
        self, folder: Path, question: Question, overrides: list[str], tasks: EvaluationTasks | None
    ) -> None:
        self._store = FolderStore(str(folder))
        self._question = question
        self._overrides = overrides
        task_digests = tasks.digests if tasks else None
        evaluation = f"{question.evaluation_harnesses} {question.shares_warm_start} {task_digests}"
        self._evaluation_digest = hashlib.sha256(evaluation.encode()).hexdigest()[:6]

    def load(self, seeds: Sequence[int]) -> dict[tuple[str, int], Trial]:
        """Return the saved trials, by arm and seed.

        Arms that share a warm start count only if all are saved, since another machine would make another.
        """
        trials: dict[tuple[str, int], Trial] = {}
        for seed in seeds:
            files = {
                arm: load_if_exists(self._store, self._key(arm, seed), _TrialFile)
                for arm in self._question.arms
            }
            if all(files.values()) or not self._question.shares_warm_start:
                trials |= {(arm, seed): file.trial for arm, file in files.items() if file}
        return trials

    def add(self, arm: str, seed: int, trial: Trial) -> None:
        save(self._store, self._key(arm, seed), _TrialFile(trial=trial), indent=None)

    def _key(self, arm: str, seed: int) -> str:
        run_name = name_run(self._question.load_arm(arm, seed, self._overrides))
        return f"{arm}-{run_name}-{self._evaluation_digest}.json"
