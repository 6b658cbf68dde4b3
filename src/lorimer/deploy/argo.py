"""This module submits to an Argo server. It reads the same variables as the `argo` command."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import requests
from hera.exceptions import AlreadyExists, Forbidden, HeraException, NotFound
from hera.workflows import WorkflowsService, models

from lorimer.core.errors import InfrastructureError, InputError, first_line
from lorimer.deploy.orchestrator import Kind, Orchestrator
from lorimer.deploy.pipelines import argo
from lorimer.deploy.submission import Receipt, Submission, explain_http_error

_HOW_TO_SIGN_IN = "put what `env -u ARGO_SERVER argo auth token` prints in ARGO_TOKEN"


def identify(host: str, namespace: str | None) -> Orchestrator:
    """Ask the server for its version, and refuse a namespace that it does not manage."""
    with _connect(host, namespace) as service:
        orchestrator = Orchestrator(Kind.ARGO, service.get_version().version)
        managed = service.get_info().managed_namespace
    # The server would store a workflow in any namespace, and no controller would pick it up.
    if managed and managed != namespace:
        raise InputError(
            f"{orchestrator} at {host} watches only the namespace {managed}, and not {namespace}; "
            f"prepare {managed}, and use --namespace {managed}"
        )
    return orchestrator


def check_accepted(submission: Submission) -> None:
    """Raise what the server would raise for this submission, as far as that shows without creating it."""
    with _connect(submission.host, submission.namespace) as service:
        if submission.cron:
            with suppress(NotFound, Forbidden):
                service.get_cron_workflow(_name_schedule(submission))
                raise _explain_existing_schedule(submission)
        else:
            workflow = argo.build_workflow(submission.goal, submission.form, submission.cluster)
            service.create_workflow(models.WorkflowCreateRequest(workflow=workflow, server_dry_run=True))


def submit(submission: Submission) -> Receipt:
    """Create a Workflow, or a CronWorkflow for a schedule."""
    with _connect(submission.host, submission.namespace) as service:
        if not submission.cron:
            return _create_run(service, submission)
        try:
            return _create_schedule(service, submission, submission.cron)
        except AlreadyExists:
            raise _explain_existing_schedule(submission) from None


def terminate(host: str, namespace: str | None, run_id: str) -> None:
    with _connect(host, namespace) as service:
        service.terminate_workflow(run_id, models.WorkflowTerminateRequest(name=run_id, namespace=namespace))


@contextmanager
def _connect(host: str, namespace: str | None) -> Iterator[WorkflowsService]:
    """Yield a client, and turn its errors into ours."""
    if not namespace:
        raise InputError("Argo needs --namespace, or ARGO_NAMESPACE")
    try:
        yield WorkflowsService(
            f"{host}/",
            verify_ssl=os.environ.get("ARGO_INSECURE_SKIP_VERIFY") != "true",
            token=os.environ.get("ARGO_TOKEN", "").strip() or None,
            namespace=namespace,
        )
    except HeraException as error:
        status = getattr(error, "status_code", 500)
        raise explain_http_error("Argo", host, status, str(error), _HOW_TO_SIGN_IN) from None
    except requests.JSONDecodeError:
        raise InputError(f"{host} did not answer as an Argo server does") from None
    except requests.RequestException as error:
        raise InfrastructureError(f"Argo at {host} did not answer: {first_line(error)[:300]}") from None


def _explain_existing_schedule(submission: Submission) -> InputError:
    name = _name_schedule(submission)
    return InputError(
        f"the schedule {name} already exists; to replace it, first run `argo cron delete {name}`"
    )


def _create_run(service: WorkflowsService, submission: Submission) -> Receipt:
    workflow = argo.build_workflow(submission.goal, submission.form, submission.cluster)
    name = service.create_workflow(models.WorkflowCreateRequest(workflow=workflow)).metadata.name
    return Receipt(str(name), f"{submission.host}/workflows/{submission.namespace}/{name}")


def _create_schedule(service: WorkflowsService, submission: Submission, cron: str) -> Receipt:
    schedule = argo.build_cron_workflow(
        submission.goal, submission.form, submission.cluster, _name_schedule(submission), cron
    )
    request = models.CreateCronWorkflowRequest(cron_workflow=schedule)
    name = service.create_cron_workflow(request).metadata.name
    return Receipt(str(name), f"{submission.host}/cron-workflows/{submission.namespace}/{name}")


def _name_schedule(submission: Submission) -> str:
    return f"lorimer-{submission.name}"
