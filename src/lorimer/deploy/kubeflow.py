"""Submitting to Kubeflow Pipelines."""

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
_SIGN_IN = (
    "a multi-user Kubeflow needs --namespace, and a token in KF_PIPELINES_TOKEN, a token's file in "
    "KF_PIPELINES_SA_TOKEN_PATH or a session cookie in KF_PIPELINES_COOKIE"
)


def submit(wanted: Submission) -> Receipt:
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch, contextlib.redirect_stdout(sys.stderr):
        file = Path(scratch, "pipeline.yaml")
        file.write_text(compile_kfp(wanted.goal, wanted.form, wanted.cluster), encoding="utf-8")
        try:
            return _send(wanted, str(file))
        except kfp_server_api.ApiException as error:
            body = error.body.decode(errors="replace") if isinstance(error.body, bytes) else error.body
            raise explain_http_error(
                "Kubeflow", wanted.host, error.status or 500, body or error.reason, _SIGN_IN
            ) from None
        except (urllib3.exceptions.HTTPError, TimeoutError) as error:
            cause = first_line(getattr(error, "reason", None) or error)
            raise InfrastructureError(f"Kubeflow at {wanted.host} did not answer: {cause}") from None


def _send(wanted: Submission, file: str) -> Receipt:
    client = _client(wanted)
    # Also when a sign-in page answers in the API's place, which the client reads as an empty answer.
    health = client._healthz_api.healthz_service_get_healthz(_preload_content=False, _request_timeout=20)
    if "json" not in health.headers.get("content-type", ""):
        raise InputError(f"{wanted.host} answered with a page, not as Kubeflow's API does; {_SIGN_IN}")
    if health.json().get("multi_user") and not wanted.namespace:
        raise InputError(f"Kubeflow at {wanted.host} is multi-user: name your profile with --namespace")
    namespace = wanted.namespace if health.json().get("multi_user") else None
    experiment = client.create_experiment(_EXPERIMENT, namespace=namespace).experiment_id
    common = {"job_name": wanted.name, "pipeline_package_path": file, "params": wanted.form}
    if account := wanted.cluster.role("stage").service_account:
        common["service_account"] = account
    if wanted.cron:
        cron = f"0 {wanted.cron}"  # Kubeflow's first field is the second
        earlier = _schedules(client, experiment, wanted.name)
        made = client.create_recurring_run(
            experiment, cron_expression=cron, max_concurrency=1, no_catchup=True, **common
        )
        for one in earlier:
            client.disable_recurring_run(one)
            print(f"disabled the earlier schedule {wanted.name} ({one})")
        identity, page = made.recurring_run_id, "recurringrun"
    else:
        identity, page = client.run_pipeline(experiment, **common).run_id, "runs"
    root = os.environ.get("KF_PIPELINES_UI_ENDPOINT", wanted.host).rstrip("/")
    return Receipt(identity, f"{root}/#/{page}/details/{identity}")


def _schedules(client: Any, experiment: str, name: str) -> list[str]:
    """The enabled ones of that name. Kubeflow would run them all, beside the new one."""
    found, token = [], ""
    while True:
        page = client.list_recurring_runs(page_token=token, page_size=100, experiment_id=experiment)
        found += [one for one in page.recurring_runs or () if one.display_name == name]
        if not (token := page.next_page_token):
            return [one.recurring_run_id for one in found if one.status == "ENABLED"]


def _client(wanted: Submission) -> Any:
    token, token_file = os.environ.get("KF_PIPELINES_TOKEN"), os.environ.get("KF_PIPELINES_SA_TOKEN_PATH")
    if token_file and not token:
        token = Path(token_file).read_text()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return kfp.Client(
            wanted.host,
            # Without one, the client asks the server by itself, and retries for half a minute.
            namespace=wanted.namespace or "default",
            existing_token=token.strip() if token else None,
            cookies=os.environ.get("KF_PIPELINES_COOKIE"),
            ssl_ca_cert=os.environ.get("SSL_CERT_FILE"),
        )
