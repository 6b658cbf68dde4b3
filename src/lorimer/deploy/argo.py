"""Submitting to an Argo server, with the variables that the `argo` command reads."""

import os

import requests
from hera.exceptions import AlreadyExists, HeraException
from hera.workflows import WorkflowsService, models

from lorimer.core.errors import InfrastructureError, InputError, first_line
from lorimer.deploy.pipelines import argo
from lorimer.deploy.submission import Receipt, Submission, explain_http_error

_SIGN_IN = "put what `argo auth token` prints in ARGO_TOKEN"


def submit(wanted: Submission) -> Receipt:
    if not wanted.namespace:
        raise InputError("Argo needs --namespace, or ARGO_NAMESPACE")
    service = WorkflowsService(
        f"{wanted.host}/",
        verify_ssl=os.environ.get("ARGO_INSECURE_SKIP_VERIFY") != "true",
        token=os.environ.get("ARGO_TOKEN", "").strip() or None,
        namespace=wanted.namespace,
    )
    try:
        if wanted.cron:
            schedule = argo.cron_workflow(
                wanted.goal, wanted.form, wanted.cluster, f"lorimer-{wanted.name}", wanted.cron
            )
            request = models.CreateCronWorkflowRequest(cron_workflow=schedule)
            name, page = service.create_cron_workflow(request).metadata.name, "cron-workflows"
        else:
            run = models.WorkflowCreateRequest(
                workflow=argo.workflow(wanted.goal, wanted.form, wanted.cluster)
            )
            name, page = service.create_workflow(run).metadata.name, "workflows"
    except AlreadyExists:
        remedy = f"to replace it, first run `argo cron delete lorimer-{wanted.name}`"
        raise InputError(f"the schedule lorimer-{wanted.name} already exists; {remedy}") from None
    except HeraException as error:
        raise explain_http_error(
            "Argo", wanted.host, getattr(error, "status_code", 500), str(error), _SIGN_IN
        ) from None
    except requests.JSONDecodeError:
        raise InputError(f"{wanted.host} did not answer as an Argo server does") from None
    except requests.RequestException as error:
        raise InfrastructureError(
            f"Argo at {wanted.host} did not answer: {first_line(error)[:300]}"
        ) from None
    return Receipt(str(name), f"{wanted.host}/{page}/{wanted.namespace}/{name}")
