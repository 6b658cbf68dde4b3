"""This module runs a trainer in a cluster's pods. It has both the stage's side and a pod's program.

The two sides meet only in the store. The stage keeps renewing a lease there, and a pod stops its ranks when
that lease is gone, replaced or no longer renewed. Each pod runs torchrun, and copies its ranks' reports to
the store for the stage to read.
"""

import os
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from lorimer.cluster.stage_pod import StagePod
from lorimer.cluster.trainer import POD_NAME_VARIABLE, TrainerJob, TrainerPods, run_trainer_job
from lorimer.config.whole import Config
from lorimer.core.concurrency import send_heartbeats
from lorimer.core.errors import InfrastructureError, LorimerError
from lorimer.core.mounts import load_mounted_variables
from lorimer.core.progress import Progress
from lorimer.core.records import Document
from lorimer.core.redaction import redact
from lorimer.inference.settings import KEY_VARIABLE
from lorimer.model.loading.source import locate_model
from lorimer.pipeline.context.checkpoints import Checkpoints
from lorimer.pipeline.context.run_context import build_context
from lorimer.pipeline.devices import share_threads
from lorimer.pipeline.launch import rank_main
from lorimer.pipeline.launch.launcher import (
    CONVERSION_ROUND,
    TRAINER_FOLDER,
    TRIAL_ROUND,
    TrainerSpec,
    plan_trainer,
)
from lorimer.runs.run import Run
from lorimer.store.base import Store
from lorimer.store.documents import load, load_if_exists, save
from lorimer.store.locations import open_store
from lorimer.training.distributed.reports import Report
from lorimer.training.distributed.torchrun import Node, run_torchrun

_LEASE_KEY = f"{TRAINER_FOLDER}/lease.json"
_RENEW_SECONDS = 2.0
_POLL_SECONDS = 1.0
_EXPIRY_SECONDS = 60.0


class TrainerLease(Document):
    """A TrainerLease lets the pods of one Job run. It names them once they all have a node."""

    job: str
    renewals: int
    pods: list[str]
    first_address: str


class StoredReports(Document):
    reports: list[Report]


def _report_key(job: str, pod: str, number: int) -> str:
    return f"{TRAINER_FOLDER}/{job}/{pod}.{number}.json"


@contextmanager
def run_ranks_in_pods(
    run: Run, spec: TrainerSpec, stage_pod: StagePod, progress: Progress
) -> Iterator["PodReports"]:
    """Start the trainer's Job, and yield the source of its reports. Leaving the block stops its pods."""
    name = f"lorimer-trainer-{uuid.uuid4().hex[:12]}"
    renewals = count()
    pods: TrainerPods | None = None

    def renew_lease() -> None:
        lease = TrainerLease(
            job=name,
            renewals=next(renewals),
            pods=pods.names if pods else [],
            first_address=pods.first_address if pods else "",
        )
        save(run.store, _LEASE_KEY, lease)

    run.store.remove(TRAINER_FOLDER)  # this stops the pods of an earlier stage that was killed
    try:
        with send_heartbeats(renew_lease, _RENEW_SECONDS):
            job = _describe_job(run, spec, name)
            with run_trainer_job(
                stage_pod, job, run.labels, run.config.pending_timeouts, progress.say
            ) as pods:
                yield PodReports(run.store, name, pods)
    finally:
        with suppress(LorimerError, OSError):
            run.store.remove(TRAINER_FOLDER)


def _describe_job(run: Run, spec: TrainerSpec, name: str) -> TrainerJob:
    from lorimer.training.memory import estimate_trainer_pod_mb, read_dimensions

    config = run.config
    dimensions = read_dimensions(Checkpoints(run).base_files)
    return TrainerJob(
        name=name,
        module=__name__,
        arguments=[run.location, str(spec.round_number), name],
        pods=config.train.pods,
        gpus=config.train.gpus,
        memory_mb=estimate_trainer_pod_mb(dimensions, config.train, config.episode.context_tokens),
        role=config.cluster.role("trainer"),
        remedy=_suggest_remedy(config, spec.round_number),
        secret_variables=[KEY_VARIABLE] if config.engine.url else [],
    )


def _suggest_remedy(config: Config, round_number: int) -> str:
    """Return what to change if the trainer's pods do not fit in the cluster."""
    remedy = "lower train.pods, train.gpus or cluster.roles.trainer.memory"
    runs_alone = round_number in (TRIAL_ROUND, CONVERSION_ROUND)
    if config.engine.gpus and not config.train.trains_after_rollouts and not runs_alone:
        return (
            "rollout and train run at the same time, "
            f"so set train.max_staleness={config.train.steps - 1} to take turns, {remedy}"
        )
    return remedy


class PodReports:
    """PodReports reads, in the stage, the reports that the trainer's pods have put in the store."""

    def __init__(self, store: Store, job: str, pods: TrainerPods) -> None:
        self._store = store
        self._job = job
        self._pods = pods
        self._files_read = dict.fromkeys(pods.names, 0)

    def read_reports(self, timeout: float) -> list[Report]:
        reports = []
        for pod in self._files_read:
            while self._store.exists(key := _report_key(self._job, pod, self._files_read[pod])):
                reports += load(self._store, key, StoredReports).reports
                self._files_read[pod] += 1
        # Reports come first, because a rank's own error says more than the state of its pod.
        if not reports:
            self._pods.check(timeout)
        return reports


def main(arguments: Sequence[str]) -> int:
    """Run one of the trainer's pods, and return its exit code."""
    load_mounted_variables()
    run_location, round_number, job = arguments
    try:
        _TrainerPod(open_store(run_location), job).run(int(round_number))
    except _LeaseEnded:
        pass
    except (LorimerError, OSError) as error:
        # The store does not work, so the stage reads this from the pod's log.
        print(f"lorimer: {redact(str(error))}", file=sys.stderr)
        return getattr(error, "exit_code", 1)
    return 0


class _LeaseEnded(Exception):
    """The stage has finished with this pod, or another stage has taken its place."""


class _TrainerPod:
    def __init__(self, store: Store, job: str) -> None:
        self._store = store
        self._job = job
        self._name = os.environ[POD_NAME_VARIABLE]
        self._files_written = 0
        self._lease: TrainerLease | None = None
        self._renewed_at = time.monotonic()

    def run(self, round_number: int) -> None:
        """Run the ranks until they fail or the lease ends. This returns only by raising."""
        # A pod that gives its node back, because the others have none, is never named in the lease.
        while not (self._lease and self._name in self._lease.pods):
            time.sleep(_POLL_SECONDS if self._lease else 0)
            self._check_lease()

        try:
            self._run_ranks(round_number, self._lease.first_address)
        except (LorimerError, OSError) as error:
            self._store_reports([Report.from_error(error)])
        # Exiting now could make the stage see the pod's end before it has read why.
        while True:
            self._check_lease()
            time.sleep(_POLL_SECONDS)

    def _run_ranks(self, round_number: int, first_address: str) -> None:
        run = Run(self._store)
        context = build_context(run, Progress())
        spec = plan_trainer(context, round_number)
        settings = spec.settings

        def fetch(key: str) -> Path:
            return locate_model(context.checkpoints.location(key), run.file.model_revision)

        variables = share_threads(settings.ranks_per_pod) | spec.build_rank_variables(run, fetch)
        node = None
        if settings.pods > 1:
            node = Node(int(os.environ["JOB_COMPLETION_INDEX"]), settings.pods, first_address)

        self._check_lease()  # fetching may have taken long
        with run_torchrun(rank_main.__name__, settings.ranks_per_pod, variables, node) as torchrun:
            while True:
                reports = torchrun.read_reports(_POLL_SECONDS)
                self._check_lease()
                if reports:
                    self._store_reports(reports)
                if any(report.kind == "exit" for report in reports):
                    return

    def _store_reports(self, reports: list[Report]) -> None:
        # Only this process knows which variables came from the pod's Secrets.
        document = StoredReports(reports=[report.redacted() for report in reports])
        save(self._store, _report_key(self._job, self._name, self._files_written), document)
        self._files_written += 1

    def _check_lease(self) -> None:
        """Raise unless the stage still wants this pod. Renewals are timed by this machine's clock alone."""
        started = time.monotonic()
        lease = load_if_exists(self._store, _LEASE_KEY, TrainerLease)
        # While the store is down the stage cannot renew the lease, so that time does not count.
        self._renewed_at += time.monotonic() - started
        if lease is None or lease.job != self._job:
            raise _LeaseEnded

        if lease != self._lease:
            self._lease = lease
            self._renewed_at = time.monotonic()
        elif time.monotonic() - self._renewed_at > _EXPIRY_SECONDS:
            raise InfrastructureError(
                f"the trainer's stage has not been heard from for {_EXPIRY_SECONDS:g} s"
            )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
