"""This module submits to Kubeflow Pipelines."""

import contextlib
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kfp
import kfp_server_api
import urllib3

from lorimer.core.errors import InfrastructureError, InputError, first_line
from lorimer.deploy.orchestrator import Kind, Orchestrator
from lorimer.deploy.pipelines.kubeflow import compile_kfp
from lorimer.deploy.submission import Receipt, Submission, explain_http_error

_EXPERIMENT = "lorimer"
_HOW_TO_SIGN_IN = (
    "a multi-user Kubeflow needs --namespace, and a token in KF_PIPELINES_TOKEN, a token's file in "
    "KF_PIPELINES_SA_TOKEN_PATH or a session cookie in KF_PIPELINES_COOKIE"
)


def identify(host: str, namespace: str | None) -> Orchestrator:
    """Ask the server whether it is standalone or multi-user, and for its version."""
    with _connect(host, namespace) as client:
        return _identify(client, host, namespace)


def check_accepted(submission: Submission) -> None:
    """Raise unless the server lets this user into the namespace. Kubeflow has no dry run."""
    with _connect(submission.host, submission.namespace) as client:
        client.list_experiments(page_size=1, namespace=submission.namespace)


def submit(submission: Submission) -> Receipt:
    """Compile the pipeline, and create a run, or a recurring run for a schedule."""
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        file = Path(scratch, "pipeline.yaml")
        file.write_text(compile_kfp(submission.goal, submission.form, submission.cluster), encoding="utf-8")
        with _connect(submission.host, submission.namespace) as client:
            return _send(client, submission, str(file))


def terminate(host: str, namespace: str | None, run_id: str) -> None:
    with _connect(host, namespace) as client:
        client.terminate_run(run_id)


def _send(client: Any, submission: Submission, pipeline_file: str) -> Receipt:
    _identify(client, submission.host, submission.namespace)
    # A standalone server ignores the namespace.
    experiment = client.create_experiment(_EXPERIMENT, namespace=submission.namespace).experiment_id

    options = {"job_name": submission.name, "pipeline_package_path": pipeline_file, "params": submission.form}
    service_account = submission.cluster.role("stage").service_account
    if service_account:
        options["service_account"] = service_account

    ui = os.environ.get("KF_PIPELINES_UI_ENDPOINT", submission.host).rstrip("/")
    if not submission.cron:
        run_id = client.run_pipeline(experiment, **options).run_id
        return Receipt(run_id, f"{ui}/#/runs/details/{run_id}")

    # Kubeflow would run earlier schedules of this name beside the new one.
    earlier_ids = _list_enabled_schedules(client, experiment, submission.name)
    cron = f"0 {submission.cron}"  # Kubeflow's first field is for seconds
    schedule_id = client.create_recurring_run(
        experiment, cron_expression=cron, max_concurrency=1, no_catchup=True, **options
    ).recurring_run_id
    for earlier_id in earlier_ids:
        client.disable_recurring_run(earlier_id)
        print(f"disabled the earlier schedule {submission.name} ({earlier_id})")
    return Receipt(schedule_id, f"{ui}/#/recurringrun/details/{schedule_id}")


@contextlib.contextmanager
def _connect(host: str, namespace: str | None) -> Iterator[Any]:
    """Yield a client, and turn its errors into ours."""
    token = os.environ.get("KF_PIPELINES_TOKEN")
    token_file = os.environ.get("KF_PIPELINES_SA_TOKEN_PATH")
    if token_file and not token:
        token = Path(token_file).read_text()

    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        client = kfp.Client(
            host,
            # Without a namespace, or with its default of "kubeflow", the client asks the server by itself,
            # and retries for half a minute.
            namespace=namespace if namespace and namespace != "kubeflow" else "default",
            existing_token=token.strip() if token else None,
            cookies=os.environ.get("KF_PIPELINES_COOKIE"),
            ssl_ca_cert=os.environ.get("SSL_CERT_FILE"),
        )

    try:
        # The client prints links, which must not mix with the results on standard output.
        with contextlib.redirect_stdout(sys.stderr):
            yield client
    except kfp_server_api.ApiException as error:
        body = error.body.decode(errors="replace") if isinstance(error.body, bytes) else error.body
        remedy = _HOW_TO_SIGN_IN
        if error.status == 403 and "is not authorized" in str(body):
            remedy = f"{namespace} is not a profile that you may use; name yours with --namespace"
        raise explain_http_error(
            "Kubeflow", host, error.status or 500, body or error.reason, remedy
        ) from None
    except (urllib3.exceptions.HTTPError, TimeoutError) as error:
        cause = first_line(getattr(error, "reason", None) or error)
        raise InfrastructureError(f"Kubeflow at {host} did not answer: {cause}") from None


def _identify(client: Any, host: str, namespace: str | None) -> Orchestrator:
    # This reads the raw reply. The client drops the version, and takes a sign-in page for an empty answer.
    try:
        reply = client._healthz_api.healthz_service_get_healthz(_preload_content=False, _request_timeout=20)
    except kfp_server_api.ApiException as error:
        if error.status != 404:
            raise
        raise InputError(
            f"{host} has no API of Kubeflow Pipelines 2; in a full Kubeflow, the address ends in /pipeline"
        ) from None
    if "json" not in reply.headers.get("content-type", ""):
        raise InputError(f"{host} answered with a page, not as Kubeflow's API does; {_HOW_TO_SIGN_IN}")

    # The UI's server answers in place of the API server, and has other names for some of its fields.
    health = reply.json()
    if health.get("apiServerReady") is False:
        raise InfrastructureError(f"Kubeflow's UI at {host} answers, but cannot reach its API server")
    kind = Kind.MULTI_USER if health.get("multi_user") else Kind.STANDALONE
    if kind is Kind.MULTI_USER and not namespace:
        raise InputError(f"Kubeflow at {host} is multi-user: name your profile with --namespace")
    return Orchestrator(kind, health.get("tag_name") or health.get("apiServerTagName") or "")


def _list_enabled_schedules(client: Any, experiment: str, name: str) -> list[str]:
    """Return the ids of the experiment's enabled recurring runs that have this name."""
    ids = []
    page_token = ""
    while True:
        page = client.list_recurring_runs(page_token=page_token, page_size=100, experiment_id=experiment)
        for schedule in page.recurring_runs or ():
            if schedule.display_name == name and schedule.status == "ENABLED":
                ids.append(schedule.recurring_run_id)
        page_token = page.next_page_token
        if not page_token:
            return ids
