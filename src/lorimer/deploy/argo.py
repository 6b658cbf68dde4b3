"""This module submits to an Argo server. It reads the same variables as the `argo` command."""

import os

import requests
from hera.exceptions import AlreadyExists, HeraException
from hera.workflows import WorkflowsService, models

from lorimer.core.errors import InfrastructureError, InputError, first_line
from lorimer.deploy.pipelines import argo
from lorimer.deploy.submission import Receipt, Submission, explain_http_error

_HOW_TO_SIGN_IN = "put what `argo auth token` prints in ARGO_TOKEN"


def submit(submission: Submission) -> Receipt:
    """Create a Workflow, or a CronWorkflow for a schedule."""
    if not submission.namespace:
        raise InputError("Argo needs --namespace, or ARGO_NAMESPACE")

    host = submission.host
    service = WorkflowsService(
        f"{host}/",
        verify_ssl=os.environ.get("ARGO_INSECURE_SKIP_VERIFY") != "true",
        token=os.environ.get("ARGO_TOKEN", "").strip() or None,
        namespace=submission.namespace,
    )
    try:
        if submission.cron:
            return _create_schedule(service, submission, submission.cron)
        return _create_run(service, submission)
    except AlreadyExists:
        name = _name_schedule(submission)
        remedy = f"to replace it, first run `argo cron delete {name}`"
        raise InputError(f"the schedule {name} already exists; {remedy}") from None
    except HeraException as error:
        status = getattr(error, "status_code", 500)
        raise explain_http_error("Argo", host, status, str(error), _HOW_TO_SIGN_IN) from None
    except requests.JSONDecodeError:
        raise InputError(f"{host} did not answer as an Argo server does") from None
    except requests.RequestException as error:
        raise InfrastructureError(f"Argo at {host} did not answer: {first_line(error)[:300]}") from None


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
