"""This module submits to Kubeflow Pipelines."""

import contextlib
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import kfp
import kfp_server_api
import urllib3

from lorimer.core.errors import InfrastructureError, InputError, first_line
from lorimer.deploy.pipelines.kubeflow import compile_kfp
from lorimer.deploy.submission import Receipt, Submission, explain_http_error

_EXPERIMENT = "lorimer"
_HOW_TO_SIGN_IN = (
    "a multi-user Kubeflow needs --namespace, and a token in KF_PIPELINES_TOKEN, a token's file in "
    "KF_PIPELINES_SA_TOKEN_PATH or a session cookie in KF_PIPELINES_COOKIE"
)


def submit(submission: Submission) -> Receipt:
    """Compile the pipeline, and create a run, or a recurring run for a schedule."""
    host = submission.host
    # The client prints links, which must not mix with the results on standard output.
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch, contextlib.redirect_stdout(sys.stderr):
        file = Path(scratch, "pipeline.yaml")
        file.write_text(compile_kfp(submission.goal, submission.form, submission.cluster), encoding="utf-8")
        try:
            return _send(submission, str(file))
        except kfp_server_api.ApiException as error:
            body = error.body.decode(errors="replace") if isinstance(error.body, bytes) else error.body
            status = error.status or 500
            raise explain_http_error(
                "Kubeflow", host, status, body or error.reason, _HOW_TO_SIGN_IN
            ) from None
        except (urllib3.exceptions.HTTPError, TimeoutError) as error:
            cause = first_line(getattr(error, "reason", None) or error)
            raise InfrastructureError(f"Kubeflow at {host} did not answer: {cause}") from None


def _send(submission: Submission, pipeline_file: str) -> Receipt:
    client = _connect(submission)
    namespace = _choose_namespace(client, submission)
    experiment = client.create_experiment(_EXPERIMENT, namespace=namespace).experiment_id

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


def _connect(submission: Submission) -> Any:
    token = os.environ.get("KF_PIPELINES_TOKEN")
    token_file = os.environ.get("KF_PIPELINES_SA_TOKEN_PATH")
    if token_file and not token:
        token = Path(token_file).read_text()

    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return kfp.Client(
            submission.host,
            # Without a namespace, the client asks the server by itself, and retries for half a minute.
            namespace=submission.namespace or "default",
            existing_token=token.strip() if token else None,
            cookies=os.environ.get("KF_PIPELINES_COOKIE"),
            ssl_ca_cert=os.environ.get("SSL_CERT_FILE"),
        )


def _choose_namespace(client: Any, submission: Submission) -> str | None:
    """Check that the API answers, and return the namespace to name. A single-user Kubeflow takes none."""
    # This reads the raw reply, because the client would take a sign-in page for an empty answer.
    health = client._healthz_api.healthz_service_get_healthz(_preload_content=False, _request_timeout=20)
    if "json" not in health.headers.get("content-type", ""):
        raise InputError(
            f"{submission.host} answered with a page, not as Kubeflow's API does; {_HOW_TO_SIGN_IN}"
        )

    if not health.json().get("multi_user"):
        return None
    if not submission.namespace:
        raise InputError(f"Kubeflow at {submission.host} is multi-user: name your profile with --namespace")
    return submission.namespace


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
