"""What stages work with: the run, sandboxes, MLflow, and a model that stays loaded or served between them."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from lorimer.cluster.stage_pod import STAGE_LABEL, get_stage_pod
from lorimer.core.errors import InputError
from lorimer.core.progress import Progress
from lorimer.core.records import PoolTask, SkippedTask
from lorimer.inference.weight_sync import WeightsRef
from lorimer.model.loading.source import fingerprint, locate_model
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.runs import outputs
from lorimer.runs.graph import Checkpoint
from lorimer.runs.run import Run
from lorimer.runs.series.state import find_series
from lorimer.runs.tracking.background_sync import KeepingUp
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.protocol import Sandboxes
from lorimer.store.base import Store
from lorimer.store.checksums import verify_checksums
from lorimer.store.locations import make_absolute
from lorimer.synthesis.gate import IsExam, check_tasks, warnings_of
from lorimer.synthesis.passed import Passed
from lorimer.synthesis.writer import Writer
from lorimer.tasks.builtin.generator import make_pool_entry

if TYPE_CHECKING:
    from lorimer.model.policy import Policy
    from lorimer.pipeline.serving import Serving
    from lorimer.rollout.rollouts import Rollouts
    from lorimer.rollout.samplers import RemoteSampler, Sampler

_BASE = "base"


@dataclass(frozen=True)
class OwnParts:
    """What a caller of the Python API puts in place of ours."""

    sandboxes: Callable[[], Sandboxes] | None = None
    writer: Writer | None = None

    @property
    def names(self) -> list[str]:
        return [name for name, part in vars(self).items() if part is not None]


class Workbench:
    """torch and MLflow are imported when first needed: several stages need neither."""

    def __init__(
        self,
        run: Run,
        progress: Progress,
        base: "Policy | None" = None,
        name: str = "run",
        own: OwnParts | None = None,
    ) -> None:
        """`name` tells this process's pods from those of the run's other stages."""
        self.run = run
        self.config = run.config
        self.progress = progress
        run.own_files.progress = progress
        self.own = own or OwnParts()
        self.baselines = BaselineCache(run.store)
        self.mlflow = KeepingUp(run, progress)
        self._name = name
        self._site = get_stage_pod()
        self._policy: Policy | None = base
        self._servers = ExitStack()
        self._serving: Serving | None = None
        # The store key of the weights in memory; None once training has moved them on.
        self.loaded: str | None = _BASE if base else None

    @property
    def is_served(self) -> bool:
        return bool(self.config.needs_server or self._site)

    @property
    def gates_at_once(self) -> int | None:
        return self.config.episode.concurrency if self._site else None

    def weights_key(self, checkpoint: Checkpoint) -> str:
        return checkpoint.made_by / outputs.MODEL if checkpoint.made_by else _BASE

    def policy(self, key: str) -> "Policy":
        from lorimer.model.policy import Policy

        if self._policy is None or self.loaded != key:
            self._policy = None  # first, so that two are never in memory
            config = self.config
            self._policy = Policy(self.folder(key), config.episode.context_tokens, config.train.precision)
            self.run.store.release(key)
        self.loaded = key
        return self._policy

    def location(self, key: str) -> str:
        """Where another machine finds those weights."""
        return self.run.base_model if key == _BASE else make_absolute(self.run.store.locate(key))

    def weights(self, key: str) -> WeightsRef:
        return WeightsRef(
            model=self.location(key), revision=self.run.file.model_revision if key == _BASE else None
        )

    def sampler(self, key: str) -> "Sampler":
        from lorimer.rollout.samplers import EmbeddedSampler

        return self.served(self.weights(key)) if self.is_served else EmbeddedSampler(self.policy(key))

    def other_sampler(self, weights: WeightsRef) -> "Sampler":
        """For a model that is not this run's, but has its tokenizer."""
        if self.is_served:
            return self.served(weights)
        from lorimer.model.policy import Policy
        from lorimer.rollout.samplers import EmbeddedSampler

        self._policy, config = None, self.config
        folder = locate_model(str(weights.model), weights.revision)
        return EmbeddedSampler(Policy(folder, config.episode.context_tokens, config.train.precision))

    def served(self, weights: WeightsRef) -> "RemoteSampler":
        """A server that this starts stays until `release_server`."""
        from lorimer.pipeline.serving import Serving
        from lorimer.rollout.samplers import RemoteSampler

        self._serving = self._serving or Serving(self.run, self.progress, self._servers)
        return RemoteSampler(self._serving.endpoint(weights), self.tokenizer)

    @cached_property
    def tokenizer(self) -> "Sampler":
        from lorimer.rollout.samplers import TokenizerOnlySampler

        return TokenizerOnlySampler(self.base_files)

    @property
    def base_files(self) -> Path:
        """The base model's folder, perhaps without its weights."""
        return locate_model(self.run.base_model, self.run.file.model_revision, weights=False)

    def release_server(self) -> None:
        self._serving = None
        self._servers.close()

    def rollouts(self, sampler: "Sampler") -> "Rollouts":
        from lorimer.rollout.black_box import BlackBox, install_black_boxes
        from lorimer.rollout.rollouts import Rollouts

        roster, config = self.run.harnesses, self.config
        if self._site is None:
            boxes = install_black_boxes(roster.recipes, self.progress.say)
        else:
            boxes = {name: BlackBox(name, recipe, None) for name, recipe in roster.recipes.items()}
        elsewhere = self.own.sandboxes if self._site is None else self.sandboxes
        return Rollouts(
            sampler, config.episode, config.sandbox, boxes, elsewhere, roster.space, self.baselines
        )

    def gate_memory(self, earlier: Run | None) -> Passed:
        place = type(self.own.sandboxes()).__name__ if self.own.sandboxes else bool(self._site)
        conditions = f"{version('lorimer')} {place} {self.config.cluster.registry} {self.config.sandbox!r}"
        return Passed([_shared_store(run) for run in (self.run, earlier) if run], conditions)

    def admit(
        self, label: str, folders: Mapping[str, Path], is_exam: IsExam, passed: Passed
    ) -> tuple[list[PoolTask], list[SkippedTask]]:
        """Put tasks through the gate, and store those that pass."""
        with self.progress.phase(label, "gate", len(folders)) as advance:
            results = asyncio.run(
                check_tasks(
                    folders,
                    self.sandboxes(),
                    advance,
                    self.gates_at_once,
                    is_exam,
                    passed,
                    self.baselines,
                    self.config.sandbox,
                )
            )
        for warning in warnings_of(results):
            self.progress.warn(warning)
        return (
            [self.store_task(result.task, folders[result.task]) for result in results if result.ok],
            [SkippedTask(name=result.task, problems=result.problems) for result in results if not result.ok],
        )

    def keep_task(self, digest: str, folder: Path) -> None:
        self.run.stored_tasks.keep(digest, folder)

    def sandboxes(self) -> Sandboxes:
        if self.own.sandboxes:
            return self.own.sandboxes()
        if self._site is None:
            return LocalSandboxes(self.config.sandbox)
        from lorimer.sandbox.pods.sandboxes import PodSandboxes

        labels = self.run.labels | {STAGE_LABEL: self._name}
        config = self.config
        return PodSandboxes(
            self._site,
            labels,
            config.sandbox,
            config.cluster,
            _shared_store(self.run),
            config.pending_timeouts,
            config.max_sandboxes_per_worker,
        )

    def store_task(self, name: str, folder: Path) -> PoolTask:
        entry = make_pool_entry(name, folder)
        self.keep_task(entry.digest, folder)
        return entry

    def folder(self, key: str) -> Path:
        if key != _BASE:
            return verify_checksums(self.run.store.folder(key), self.run.store.locate(key))
        folder = locate_model(self.run.base_model, self.run.file.model_revision)
        if not self.run.file.model_revision and fingerprint(folder) != self.run.file.model_fingerprint:
            raise InputError(f"{self.run.base_model} no longer holds the weights that this run started from")
        return folder


def _shared_store(run: Run) -> Store:
    """For what later runs need not work out again."""
    return series.store if (series := find_series(run)) else run.store
