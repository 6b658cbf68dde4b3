"""This module proves an installation with the smallest whole run, and reports on each part of it."""

import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lorimer.api.doctor import CheckResult, check_store, run_check
from lorimer.api.pipelines import PendingSubmission, PipelineOptions, load_client
from lorimer.cluster.api import KubernetesApi, connect_as_user
from lorimer.core.errors import InputError, LorimerError
from lorimer.core.mounts import STORE_VARIABLE
from lorimer.core.progress import Progress
from lorimer.core.redaction import redact
from lorimer.deploy.smoke.follow import RunFollower, Success
from lorimer.deploy.smoke.inputs import NAME, build_smoke_config, write_inputs
from lorimer.runs.outputs import UNTRACKED
from lorimer.store.locations import is_in_s3, open_store


@dataclass(frozen=True)
class SmokeRequest:
    """A smoke request says where to send the smoke run. Its options must name an image."""

    options: PipelineOptions
    host: str
    namespace: str | None
    settings: Sequence[str]
    """These override the smoke run's config, each as `KEY=VALUE`."""
    checks_first: bool


def run_smoke(request: SmokeRequest, progress: Progress) -> Iterator[CheckResult]:
    """Submit the smoke run, and yield a result for each part as it comes. A failure is the last result."""
    root = os.environ.get(STORE_VARIABLE, "").rstrip("/")
    if not is_in_s3(root):
        raise InputError(f"the smoke run uploads a tiny model, so set {STORE_VARIABLE}=s3://bucket/folder")
    api = connect_as_user(request.namespace)
    if api is None:
        raise InputError("following the smoke run takes a kubeconfig; set KUBECONFIG")

    # The wait is long, so one lost request must not end it.
    api = KubernetesApi(api.settings, api.namespace)
    for result in _run(request, api, root, progress):
        yield result
        if result.status == "failed":
            return


def _run(request: SmokeRequest, api: KubernetesApi, root: str, progress: Progress) -> Iterator[CheckResult]:
    location = f"{root}/smoke-{uuid.uuid4().hex[:8]}"
    image = str(request.options.image)
    options = replace(request.options, config_file=Path(NAME))  # Kubeflow's run is named after the file.

    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        write_inputs(Path(scratch), image)
        loaded = build_smoke_config(Path(scratch), request.settings)
        submission = PendingSubmission(loaded, options, request.namespace, progress)

        def check_cluster() -> str:
            submission.check_cluster(request.host, location)
            return f"{submission.orchestrator} accepts the run"

        if request.checks_first:
            yield run_check("cluster", check_cluster)
        yield run_check("store", lambda: check_store(root))
        if submission.run_namespace:
            api.namespace = submission.run_namespace.namespace
        _check_run_can_be_followed(api)
        receipt = submission.submit(request.host, location)

    progress.say(f"waiting for {receipt.url}")
    follower = RunFollower(api, options.target, receipt.id, image, loaded.config.cluster.pending_seconds)
    problem = None
    try:
        for outcome in follower.follow():
            if isinstance(outcome, Success):
                yield CheckResult(outcome.part, "ok", redact(outcome.detail))
            else:
                problem = outcome
    finally:
        if not follower.has_ended:
            _terminate(request, receipt.id, progress)

    if problem:
        yield CheckResult(problem.part, "failed", redact(problem.detail))
    else:
        yield run_check("model", lambda: _check_model_is_stored(location))


def _check_run_can_be_followed(api: KubernetesApi) -> None:
    for resource, group in (("workflows", "argoproj.io"), ("pods", "")):
        if not api.is_allowed("list", resource, group):
            raise InputError(f"following the smoke run takes the right to list {resource} in {api.namespace}")


def _terminate(request: SmokeRequest, run_id: str, progress: Progress) -> None:
    try:
        load_client(request.options.target).terminate(request.host, request.namespace, run_id)
    except LorimerError as error:
        progress.warn(f"the smoke run {run_id} could not be terminated: {error}")
    else:
        progress.say(f"terminated the smoke run {run_id}")


def _check_model_is_stored(location: str) -> str:
    store = open_store(location)
    if not store.exists("model"):
        raise LorimerError(f"the run succeeded, but this machine does not see {store.locate('model')}")
    if store.exists(UNTRACKED):
        raise LorimerError(
            f"the model is in {store.locate('model')}, but MLflow has not got it; the log of publish says why"
        )
    return f"it is in {store.locate('model')}"
