"""A real `argo server`. There is no controller, so what it accepts is stored and not run."""

import subprocess

import argo_workflows
import pytest
import yaml
from argo_workflows.api.workflow_service_api import WorkflowServiceApi
from argo_workflows.model.io_argoproj_workflow_v1alpha1_workflow_create_request import (
    IoArgoprojWorkflowV1alpha1WorkflowCreateRequest as CreateRequest,
)

from support.kube import ROOT, kubeconfig

COMPILED = ROOT / "pipelines/compiled"


@pytest.fixture
def submit(lorimer, argo_server, namespace):
    def call(*words):
        command = ("submit", ROOT / "examples/quickstart.toml", "--target", "argo", "--image", "r/lorimer:1")
        return lorimer(*command, "--host", argo_server, "--namespace", namespace.name, *words)

    return call


@pytest.fixture
def signed_in(namespace, monkeypatch):
    namespace("create", "serviceaccount", "person")
    namespace(
        "create",
        "rolebinding",
        "person",
        "--clusterrole=cluster-admin",
        f"--serviceaccount={namespace.name}:person",
    )
    token = f"Bearer {namespace('create', 'token', 'person').strip()}"
    monkeypatch.setenv("ARGO_TOKEN", token)
    return token


def parameters(spec):
    return {one["name"]: one["value"] for one in spec["arguments"]["parameters"]}


def test_argo_lint_passes_ours_and_fails_a_dangling_input(lorimer, tmp_path):
    assert lorimer("compile", "--target", "argo", "--out", tmp_path / "run.yaml").code == 0
    subprocess.run(
        ["argo", "lint", "--offline", tmp_path / "run.yaml", *COMPILED.glob("*.argo.yaml")], check=True
    )
    (tmp_path / "bad.yaml").write_text(
        (tmp_path / "run.yaml").read_text().replace("parameters.location", "parameters.x")
    )
    assert subprocess.run(["argo", "lint", "--offline", tmp_path / "bad.yaml"]).returncode


@pytest.mark.parametrize("pipeline", ["train", "evaluate", "synthesize"])
def test_it_accepts_a_run_from_us(submit, signed_in, namespace, argo_server, pipeline):
    receipt = submit("--json", "--goal", pipeline, "--set", "engine.gpus=2").json()
    assert receipt["url"] == f"{argo_server}/workflows/{namespace.name}/{receipt['id']}"
    stored = parameters(namespace.get("workflow", receipt["id"])["spec"])
    assert (stored["engine_gpus"], stored["image"]) == ("2", "r/lorimer:1")


def test_it_accepts_a_schedule_whose_runs_are_a_series(submit, signed_in, namespace):
    assert (
        submit("--cron", "0 2 * * SAT")
        .out.strip()
        .endswith(f"/cron-workflows/{namespace.name}/lorimer-quickstart")
    )
    spec = namespace.get("cronworkflow", "lorimer-quickstart")["spec"]
    assert (spec["schedules"], spec["concurrencyPolicy"]) == (["0 2 * * sat"], "Forbid")
    assert parameters(spec["workflowSpec"])["series"] == "quickstart"
    assert "already exists" in (again := submit("--cron", "@daily")).err and again.code == 2


def test_without_a_token_it_says_how_to_get_one(submit):
    assert "ARGO_TOKEN" in (result := submit()).err and result.code == 2


def test_it_accepts_our_workflow_from_the_argo_workflows_client(
    lorimer, argo_server, signed_in, namespace, tmp_path
):
    assert lorimer("compile", "--target", "argo", "--out", tmp_path / "run.yaml").code == 0
    client = argo_workflows.ApiClient(
        argo_workflows.Configuration(host=argo_server), "Authorization", signed_in
    )
    request = CreateRequest(workflow=yaml.safe_load((tmp_path / "run.yaml").read_text()), _check_type=False)
    WorkflowServiceApi(client).create_workflow(namespace.name, request, _check_return_type=False)
    assert len(namespace.get("workflows")["items"]) == 1


def test_someone_elses_workflow_can_call_one_of_our_templates(namespace, tmp_path):
    argo = ["argo", "--kubeconfig", kubeconfig(), "--namespace", namespace.name]
    subprocess.run([*argo, "template", "create", COMPILED / "train.argo.yaml"], check=True)
    arguments = {"parameters": [{"name": "run", "value": "s3://runs/a"}, {"name": "round", "value": "1"}]}
    step = {
        "name": "score",
        "templateRef": {"name": "lorimer-train", "template": "evaluate"},
        "arguments": arguments,
    }
    spec = {"entrypoint": "theirs", "templates": [{"name": "theirs", "steps": [[step]]}]}
    theirs = {
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "Workflow",
        "metadata": {"name": "theirs"},
        "spec": spec,
    }
    (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(theirs))
    subprocess.run([*argo, "submit", tmp_path / "theirs.yaml"], check=True)


def test_doctor_names_what_a_namespace_lacks(lorimer, namespace, monkeypatch):
    def verdict():
        checks = lorimer("doctor", "--namespace", namespace.name, "--json").json()["checks"]
        return next((one["status"], one["detail"]) for one in checks if one["check"] == "cluster")

    monkeypatch.setenv("KUBECONFIG", kubeconfig())
    status, detail = verdict()
    assert status == "failed" and "no Secret lorimer-credentials" in detail and "no ConfigMap" in detail
    namespace("create", "configmap", "lorimer-settings", "--from-literal=LORIMER_STORE=s3://a/b")
    keys = [f"--from-literal={name}=x" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    namespace("create", "secret", "generic", "lorimer-credentials", *keys)
    assert verdict()[0] == "ok"
