"""This module says where a run's sandboxes, servers, ranks and workers run: on this machine, or in pods."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Protocol

from lorimer.cluster.stage_pod import STAGE_LABEL, StagePod
from lorimer.core.progress import Progress
from lorimer.inference.server.logs import ServerLogs
from lorimer.pipeline.context.replica_keeper import ServerGroup
from lorimer.runs.run import Run
from lorimer.runs.series.state import find_series
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.protocol import Sandboxes
from lorimer.store.base import Store

if TYPE_CHECKING:
    from lorimer.pipeline.launch.launcher import TrainerSpec
    from lorimer.rollout.black_box import BlackBox
    from lorimer.training.distributed.reports import ReportSource

WORKER_MODULE = "lorimer.pipeline.workers.worker_main"


class Platform(Protocol):
    """A Platform starts whatever a stage needs outside its own process."""

    # How many tasks the gate checks at once. None leaves that to the gate, which goes by this machine's size.
    gate_concurrency: int | None
    # How many workers may share a stage's gate checks and episodes, besides the stage itself.
    worker_pods: int

    def sandboxes(self) -> Sandboxes: ...

    def black_boxes(self) -> dict[str, "BlackBox"]:
        """Return the run's black-box harnesses by name, ready to start in a sandbox."""

    def start_servers(
        self, name: str, arguments: list[str], logs: ServerLogs
    ) -> AbstractContextManager[ServerGroup]:
        """Run `lorimer engine` with these arguments. The block begins once all replicas are ready."""

    def start_ranks(self, spec: "TrainerSpec") -> AbstractContextManager["ReportSource"]:
        """Run a trainer's ranks under torchrun. The block gets their reports."""

    def start_workers(self, name: str) -> AbstractContextManager[None]:
        """Start `worker_pods` workers, whose lease has this name. The block does not wait for them."""


class LocalPlatform:
    """A LocalPlatform runs everything on this machine."""

    def __init__(self, run: Run, progress: Progress) -> None:
        self._run = run
        self._progress = progress
        self.gate_concurrency: int | None = None
        self.worker_pods = 0  # One process can already keep this machine busy.

    def sandboxes(self) -> Sandboxes:
        return LocalSandboxes(self._run.config.sandbox)

    def black_boxes(self) -> dict[str, "BlackBox"]:
        from lorimer.rollout.black_box import install_black_boxes

        return install_black_boxes(self._run.harnesses.recipes, self._progress.say)

    def start_servers(
        self, name: str, arguments: list[str], logs: ServerLogs
    ) -> AbstractContextManager[ServerGroup]:
        from lorimer.inference.server.local import run_local_servers
        from lorimer.pipeline.devices import engine_variables

        config = self._run.config
        variables = [engine_variables(config, replica) for replica in range(config.engine.replicas)]
        return run_local_servers(name, arguments, variables, logs.save, self._progress.warn)

    def start_ranks(self, spec: "TrainerSpec") -> AbstractContextManager["ReportSource"]:
        from lorimer.pipeline.launch.launcher import run_local_ranks

        return run_local_ranks(self._run, spec)

    def start_workers(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()


class ClusterPlatform:
    """A ClusterPlatform starts pods in the Kubernetes cluster that this process runs in."""

    def __init__(self, run: Run, progress: Progress, stage_pod: StagePod, process_name: str) -> None:
        """`process_name` tells this process's pods from those of the run's other stages."""
        self._run = run
        self._progress = progress
        self._process_name = process_name
        self.stage_pod = stage_pod
        self.gate_concurrency: int | None = run.config.episode.concurrency
        self.worker_pods = run.config.cluster.workers - 1

    def sandboxes(self) -> Sandboxes:
        from lorimer.sandbox.pods.sandboxes import PodSandboxes

        config = self._run.config
        return PodSandboxes(
            self.stage_pod,
            self._run.labels | {STAGE_LABEL: self._process_name},
            config.sandbox,
            config.cluster,
            cache_store(self._run),
            config.pending_timeouts,
            config.max_sandboxes_per_worker,
            self._progress.warn,
        )

    def black_boxes(self) -> dict[str, "BlackBox"]:
        from lorimer.rollout.black_box import BlackBox

        # Nothing is installed here, because each harness reaches its pods in an image.
        recipes = self._run.harnesses.recipes
        return {name: BlackBox(name, recipe, None, self._progress.say) for name, recipe in recipes.items()}

    def start_servers(
        self, name: str, arguments: list[str], logs: ServerLogs
    ) -> AbstractContextManager[ServerGroup]:
        from lorimer.cluster.model_servers import run_model_servers

        run = self._run
        return run_model_servers(
            self.stage_pod,
            name,
            arguments,
            run.labels,
            run.config.engine,
            run.config.cluster.role("engine"),
            run.config.pending_timeouts,
            self._progress,
            logs.save,
        )

    def start_ranks(self, spec: "TrainerSpec") -> AbstractContextManager["ReportSource"]:
        from lorimer.pipeline.launch.pods import run_ranks_in_pods

        return run_ranks_in_pods(self._run, spec, self.stage_pod, self._progress)

    def start_workers(self, name: str) -> AbstractContextManager[None]:
        from lorimer.cluster.workers import run_workers

        run = self._run
        arguments = [run.location, name]
        return run_workers(
            self.stage_pod,
            name,
            WORKER_MODULE,
            arguments,
            run.labels,
            run.config.cluster,
            self._progress.warn,
        )


def cache_store(run: Run) -> Store:
    """Return the store for results that later runs can reuse: the series' store, or else the run's."""
    series = find_series(run)
    return series.store if series else run.store
