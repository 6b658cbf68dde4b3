"""This module builds the context that every stage is given, and decides there how and where the run works."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lorimer.cluster.stage_pod import get_stage_pod
from lorimer.config.whole import Config
from lorimer.core.progress import Progress
from lorimer.pipeline.context.checkpoints import Checkpoints
from lorimer.pipeline.context.engines import EngineProvider, InProcessEngine
from lorimer.pipeline.context.model_servers import ModelServers
from lorimer.pipeline.context.platforms import ClusterPlatform, LocalPlatform, Platform
from lorimer.report.page import render_report
from lorimer.reward.forgery.baseline import BaselineCache
from lorimer.reward.scoring import Scoring, open_scoring
from lorimer.runs.run import Run
from lorimer.runs.tracking.sync import MlflowSync
from lorimer.sandbox.protocol import Sandboxes
from lorimer.synthesis.writers.base import Writer

if TYPE_CHECKING:
    from lorimer.model.policy import Policy
    from lorimer.rollout.rollouts import Rollouts
    from lorimer.rollout.samplers import Sampler


@dataclass(frozen=True)
class CustomParts:
    """CustomParts holds what a caller of the Python API uses in place of Lorimer's own parts."""

    sandboxes: Callable[[], Sandboxes] | None = None
    writer: Writer | None = None

    @property
    def names(self) -> list[str]:
        """The names of the parts that were given."""
        return [name for name, part in vars(self).items() if part is not None]


@dataclass(frozen=True)
class RunContext:
    """A RunContext holds all that a stage works with. Building one starts nothing and loads no model."""

    run: Run
    progress: Progress
    checkpoints: Checkpoints
    engine: EngineProvider
    platform: Platform
    mlflow: MlflowSync
    baselines: BaselineCache
    custom: CustomParts
    # This makes sandboxes that may not be on this machine: a cluster's pods, or the caller's own.
    remote_sandboxes: Callable[[], Sandboxes] | None

    @property
    def config(self) -> Config:
        return self.run.config

    def sandboxes(self) -> Sandboxes:
        """Return new sandboxes: the caller's own if there are any, or else the platform's."""
        return self.remote_sandboxes() if self.remote_sandboxes else self.platform.sandboxes()

    def rollouts(self, sampler: "Sampler") -> "Rollouts":
        """Return an object that runs episodes with this sampler, in the run's harnesses and sandboxes."""
        from lorimer.rollout.rollouts import Rollouts

        return Rollouts(
            sampler,
            self.config.episode,
            self.config.sandbox,
            self.platform.black_boxes(),
            self.remote_sandboxes,
            self.run.harnesses.space,
            self.baselines,
            open_scoring=self._open_scoring,
            has_white_boxes=self.run.harnesses.has_white_boxes,
        )

    def _open_scoring(self) -> AbstractAsyncContextManager[Scoring]:
        code = self.run.reward_code
        has_scored = bool(code) and self.run.has_scored_episodes()
        return open_scoring(self.config.reward, self.run.judge_meter, code, has_scored)


def build_context(
    run: Run,
    progress: Progress,
    process_name: str = "run",
    custom: CustomParts | None = None,
    base_policy: "Policy | None" = None,
    needs_servers: bool = False,
) -> RunContext:
    """Choose the run's platform and engine.

    `base_policy` is the base model, if start-up has loaded it. With `needs_servers`, the engine is in model
    servers even if the config would allow one in this process.
    """
    custom = custom or CustomParts()
    checkpoints = Checkpoints(run)
    stage_pod = get_stage_pod()
    run.own_files.progress = progress

    platform: Platform
    remote_sandboxes = custom.sandboxes
    if stage_pod:
        platform = ClusterPlatform(run, progress, stage_pod, process_name)
        remote_sandboxes = custom.sandboxes or platform.sandboxes
    else:
        platform = LocalPlatform(run, progress)

    engine: EngineProvider
    if stage_pod or needs_servers or run.config.needs_server:
        engine = ModelServers(run, checkpoints, platform, progress)
    else:
        engine = InProcessEngine(run, checkpoints, base_policy)

    return RunContext(
        run=run,
        progress=progress,
        checkpoints=checkpoints,
        engine=engine,
        platform=platform,
        mlflow=MlflowSync(run, progress, render_report),
        baselines=BaselineCache(run.store),
        custom=custom,
        remote_sandboxes=remote_sandboxes,
    )
