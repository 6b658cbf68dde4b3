"""What stages work with: the run, a sandbox, MLflow, and one model that stays loaded between them."""

import asyncio
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.errors import InputError
from lorimer.model.source import fingerprint, locate_model
from lorimer.progress import Progress
from lorimer.records import PoolTask, SkippedTask
from lorimer.sandbox.bubblewrap import Bubblewrap
from lorimer.stages import outputs
from lorimer.stages.graph import Checkpoint
from lorimer.stages.run import Run
from lorimer.synthesis.gate import check_tasks
from lorimer.synthesis.settings_writer import SettingsWriter
from lorimer.synthesis.writer import Writer
from lorimer.tasks.builtin import settings_of
from lorimer.tasks.families import FAMILIES
from lorimer.tasks.harbor import load_task, task_digest

if TYPE_CHECKING:
    from lorimer.model.policy import Policy
    from lorimer.rollout.local import LocalRollouts
    from lorimer.stages.tracking import Tracker

_BASE = "base"


class Workbench:
    """torch and MLflow are imported when first needed: several stages need neither."""

    def __init__(self, run: Run, progress: Progress, base: "Policy | None" = None) -> None:
        self.run = run
        self.config = run.config
        self.progress = progress
        self.writer: Writer = SettingsWriter(self.config.builtin.max_depth, self.config.builtin.max_breadth)
        self._policy = base
        # The store key of the weights in memory; None once training has moved them on.
        self.loaded: str | None = _BASE if base else None

    @cached_property
    def tracker(self) -> "Tracker":
        from lorimer.stages.tracking import Tracker

        return Tracker(self.run)

    def weights_key(self, checkpoint: Checkpoint) -> str:
        return checkpoint.made_by / outputs.MODEL if checkpoint.made_by else _BASE

    def policy(self, key: str) -> "Policy":
        from lorimer.model.policy import Policy

        if self._policy is None:
            self._policy = Policy(self._folder(key))
        elif self.loaded != key:
            self._policy.restore(self._folder(key))
        self.loaded = key
        return self._policy

    def rollouts(self, policy: "Policy") -> "LocalRollouts":
        from lorimer.rollout.black_box import install_black_boxes
        from lorimer.rollout.local import LocalRollouts

        black_boxes = install_black_boxes(self.run.file.recipes, self.progress.say)
        return LocalRollouts(policy, self.config.episode, self.config.sandbox, black_boxes)

    def keep_weights(self, policy: "Policy", key: str) -> None:
        with self.run.store.new_folder(key) as folder:
            policy.save(folder)
        self.loaded = key

    def admit(self, label: str, folders: Mapping[str, Path]) -> tuple[list[PoolTask], list[SkippedTask]]:
        """Put tasks through the gate, and store those that pass."""
        with self.progress.phase(label, "gate", len(folders)) as advance:
            results = asyncio.run(check_tasks(folders, Bubblewrap(self.config.sandbox), advance))
        return (
            [self._store_task(result.task, folders[result.task]) for result in results if result.ok],
            [SkippedTask(name=result.task, problems=result.problems) for result in results if not result.ok],
        )

    def _store_task(self, name: str, folder: Path) -> PoolTask:
        digest = task_digest(folder)
        if not self.run.store.exists(f"tasks/{digest}"):
            with self.run.store.new_folder(f"tasks/{digest}") as copy:
                shutil.copytree(folder, copy, symlinks=True, dirs_exist_ok=True)
        if settings := settings_of(load_task(folder)):
            family = FAMILIES[settings.family]
            return PoolTask(name=name, digest=digest, family=family.name, look_first=family.look_first)
        return PoolTask(name=name, digest=digest)

    def _folder(self, key: str) -> Path:
        if key != _BASE:
            return self.run.store.folder(key)
        folder = locate_model(self.config.model, self.run.file.model_revision)
        if fingerprint(folder) != self.run.file.model_fingerprint:
            raise InputError(f"{self.config.model} no longer holds the weights that this run started from")
        return folder
