"""This module starts a run's own model servers, and passes them from one stage's pod to the next.

A stage hands its servers over by leaving their Job, and a note in their lease. They then wait for
`cluster.keep_servers_seconds`. The next stage that samples adopts them, and one that does not leaves them be.
"""

import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, cast

from lorimer.cluster.stage_pod import StagePod, get_stage_pod
from lorimer.core.concurrency import send_heartbeats
from lorimer.core.errors import InfrastructureError, LorimerError
from lorimer.core.progress import Progress
from lorimer.inference.server.lease import (
    Handover,
    Lease,
    LeaseHolder,
    find_handed_over_lease,
    linking_reported_damage,
    revoke_lease,
)
from lorimer.inference.server.logs import ServerLogs
from lorimer.inference.surviving_replicas import fetch_statuses
from lorimer.inference.weight_sync import WeightsRef, WeightSyncClient
from lorimer.pipeline.context.platforms import Platform
from lorimer.pipeline.context.replica_keeper import ServerGroup
from lorimer.pipeline.loop.limits import meter_gpus, record_coming_wait, record_gpu_seconds
from lorimer.runs.run import Run

if TYPE_CHECKING:  # it imports the Kubernetes client, which is slow
    from lorimer.cluster.model_servers import ServerPods

_SAVE_LOGS_SECONDS = 30.0


class OwnServers:
    """OwnServers holds the lease of a stage's servers, saves their logs and meters their GPUs."""

    def __init__(self, run: Run, platform: Platform, progress: Progress) -> None:
        self._run = run
        self._platform = platform
        self._progress = progress
        self._held: tuple[LeaseHolder, ServerGroup] | None = None

    @contextmanager
    def start(self, weights: WeightsRef) -> Iterator[ServerGroup]:
        """Start servers on these weights' model, and yield once they are ready."""
        run = self._run
        name = f"lorimer-engine-{uuid.uuid4().hex[:12]}"
        arguments = [f"--model={weights.model}", f"--run={run.store.locate()}", f"--lease={name}"]
        if weights.revision:
            arguments.append(f"--revision={weights.revision}")

        self._progress.say(f"starting the model server {name}")
        holder = LeaseHolder(run.store, name)
        starting = self._platform.start_servers(name, arguments, ServerLogs(run.store, holder.key))
        with self._hold(holder, starting) as group:
            yield group

    def find_waiting(self) -> Lease | None:
        """Return the lease of the servers that an earlier stage has handed over, if there are any."""
        return find_handed_over_lease(self._run.store) if get_stage_pod() else None

    @contextmanager
    def adopt(self, lease: Lease) -> Iterator[ServerGroup]:
        """Take over waiting servers. Unless all of them work, stop them and raise."""
        from lorimer.cluster.model_servers import adopt_model_servers

        run = self._run
        stage_pod = get_stage_pod()
        assert stage_pod and lease.handover
        _record_idle_time(run, lease.handover)

        holder = LeaseHolder(run.store, lease.server, lease.key)
        logs = ServerLogs(run.store, lease.key)
        adopting = adopt_model_servers(stage_pod, lease.handover.job, self._progress, logs.save)
        with self._hold(holder, adopting) as group:
            check_servers_have_weights(WeightSyncClient(",".join(group.list_urls()), lease.key))
            self._progress.say(f"adopted the model server {lease.server}")
            yield group

    def keep(self) -> None:
        """Leave the servers running when their block ends, if a later stage's pod could adopt them."""
        run = self._run
        stage_pod = get_stage_pod()
        seconds = run.config.cluster.keep_servers_seconds
        # Without a Workflow, the servers belong to this pod, and no janitor would stop them.
        if not (self._held and stage_pod and stage_pod.workflow and seconds):
            return

        holder, group = self._held
        usage = uuid.uuid4().hex
        if _count_gpus(run):  # Nobody would record the wait later, if no stage came.
            record_coming_wait(run, usage, _count_gpus(run), seconds)
        job = cast("ServerPods", group).keep()
        holder.handover = Handover(job=job, time=time.time(), seconds=seconds, usage=usage)
        self._progress.say(f"the model server {holder.server} waits up to {seconds:g} s for the next stage")

    @contextmanager
    def _hold(
        self, holder: LeaseHolder, servers: AbstractContextManager[ServerGroup]
    ) -> Iterator[ServerGroup]:
        run = self._run
        with (
            linking_reported_damage(run.store, holder.server),
            holder.renewing(),
            servers as group,
            send_heartbeats(group.save_logs, _SAVE_LOGS_SECONDS),
            meter_gpus(run, _count_gpus(run)),
        ):
            self._held = (holder, group)
            try:
                yield group
            finally:
                self._held = None


def release_waiting_servers(run: Run) -> None:
    """Stop any servers that wait to be adopted. If that fails, they stop when their time is up."""
    stage_pod = get_stage_pod()
    if stage_pod:
        with suppress(LorimerError, OSError):
            _release(run, stage_pod)


def check_servers_have_weights(servers: WeightSyncClient) -> None:
    """Raise unless every replica answers, and none is in the middle of a weight sync.

    One whose trainer died during an NCCL broadcast may wait in it for ever, and could load nothing else.
    """
    statuses = fetch_statuses(servers)
    for url in servers.replicas:
        if url not in statuses:
            raise InfrastructureError(f"the model server at {url} does not answer")
        if not statuses[url].has_weights:
            raise InfrastructureError(f"the model server at {url} did not finish its last weight sync")


def _release(run: Run, stage_pod: StagePod) -> None:
    lease = find_handed_over_lease(run.store)
    if lease and lease.handover:
        _record_idle_time(run, lease.handover)
        revoke_lease(run.store)
        stage_pod.api.delete("jobs", lease.handover.job)


def _record_idle_time(run: Run, handover: Handover) -> None:
    """Replace the whole wait, which was counted in advance, by the part of it that has passed."""
    waited = min(max(time.time() - handover.time, 0), handover.seconds)
    if _count_gpus(run):
        record_gpu_seconds(run, handover.usage, _count_gpus(run) * waited)


def _count_gpus(run: Run) -> int:
    return run.config.engine.gpus * run.config.engine.replicas
