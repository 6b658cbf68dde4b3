"""`lorimer submit --smoke` names what is wrong. test_guides.py has the smoke runs that succeed."""

import pytest

from support.controller import list_submitted, picking_up_first_workflow, set_status, store_kubeflow_run
from support.installations import add_settings, make_standalone
from support.kube import KEYS, ROOT, STAGE_IMAGE, TASK_IMAGE, administrators_token, kubeconfig
from support.kubeflow_api import KubeflowApi
from support.servers import KEY_ID, SECRET, free_ports, process

ABSENT_IMAGE = "localhost:1/lorimer:absent"


@pytest.fixture(scope="module")
def store_url(tmp_path_factory):
    """The cluster's own MinIO, since its network reaches no package cache. Only this process uses it."""
    folder = tmp_path_factory.mktemp("minio")
    (folder / "data/runs").mkdir(parents=True)
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = ["minio", "server", "--quiet", "--address", address, folder / "data"]
    keys = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off"}
    with process(command, f"http://{address}/minio/health/cluster", HOME=str(folder), **keys):
        yield f"http://{address}"


@pytest.fixture
def smoke(lorimer, argo_server, namespace, store_url, monkeypatch):
    """It returns the part that failed, and what was said of it."""
    monkeypatch.setenv("KUBECONFIG", kubeconfig())
    monkeypatch.setenv("ARGO_TOKEN", administrators_token())
    for name, value in (KEYS | {"AWS_ENDPOINT_URL": store_url, "LORIMER_STORE": "s3://runs/a"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("lorimer.deploy.smoke.diagnosis.PULL_SECONDS", 0)
    monkeypatch.setattr("lorimer.deploy.smoke.follow._POLL_SECONDS", 0.2)
    add_settings(namespace)

    def call(*words):
        where = (
            "--target=argo",
            "--host",
            argo_server,
            "--namespace",
            namespace.name,
            "--image",
            ABSENT_IMAGE,
        )
        result = lorimer("submit", "--smoke", "--json", *where, "--set=cluster.pending_seconds=1", *words)
        assert result.code == 1, result.err
        *earlier, last = result.json()["checks"]
        assert {one["status"] for one in earlier} <= {"ok"} and last["status"] == "failed"
        return last["check"], last["detail"]

    return call


def start_pod(namespace, workflow, image=TASK_IMAGE, script="", beside=(), **spec):
    """A pod as a controller makes it, whose main container looks like that of the stage `start`."""
    set_status(namespace, workflow, phase="Running")
    main = {
        "name": "main",
        "image": image,
        "command": ["bash", "-c", script],
        "args": ["lorimer", "stage", "start"],
    }
    if "volumes" in spec:
        main["volumeMounts"] = [{"name": "keys", "mountPath": "/keys"}]
    metadata = {"name": "start", "labels": {"workflows.argoproj.io/workflow": workflow["metadata"]["name"]}}
    spec |= {"restartPolicy": "Never", "containers": [*beside, main]}
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


def test_an_unprepared_namespace_stops_it_before_anything_is_sent(smoke, namespace):
    add_settings(namespace, AWS_ENDPOINT_URL="http://store.invalid")  # Only Amazon's S3 can do without keys.
    namespace("delete", "secret", "lorimer-credentials")
    part, detail = smoke()
    assert part == "cluster" and "no Secret lorimer-credentials" in detail and not list_submitted(namespace)


def test_a_workflow_that_nothing_picks_up_is_named_and_terminated(smoke, namespace, monkeypatch):
    monkeypatch.setattr("lorimer.deploy.smoke.diagnosis.PICK_UP_SECONDS", 0)
    part, detail = smoke()
    assert part == "controller" and f"that it watches {namespace.name}" in detail
    assert [one["spec"]["shutdown"] for one in list_submitted(namespace)] == ["Terminate"]

    make_standalone(namespace)
    namespace("apply", "-k", ROOT / "manifests/overlays/kubeflow")
    with KubeflowApi() as api:
        assert "Workflow is not in the namespace" in smoke("--target=kfp", "--host", api.url)[1]
        api.own_namespace = namespace.name
        api.on_run = store_kubeflow_run
        assert "nothing has picked" in smoke("--target=kfp", "--host", api.url)[1]
    namespace("delete", "service", "ml-pipeline")
    assert [run["state"] for run in api.runs] == ["CANCELING"] * 2


@pytest.mark.parametrize(
    ("pod", "part", "words"),
    [
        ({"image": ABSENT_IMAGE}, "image", "push it with `make images"),
        ({"nodeSelector": {"pool": "none"}}, "pods", "didn't match Pod's node affinity/selector"),
        ({"volumes": [{"name": "keys", "secret": {"secretName": "absent"}}]}, "pods", '"absent" not found'),
    ],
)
def test_a_pod_that_does_not_start_is_explained(smoke, namespace, pod, part, words):
    with picking_up_first_workflow(namespace, lambda *where: start_pod(*where, **pod)):
        found, detail = smoke()
    assert found == part and words in detail


@pytest.mark.parametrize(
    ("script", "executor_says", "part", "words"),
    [
        ("echo 'lorimer: no bucket'; echo 'launcher: exit 2'; exit 2", "", "start", "no bucket"),
        ("echo 'cannot reach MLMD'; exit 1", "", "start", "main exited with 1 (Error); cannot reach MLMD"),
        ("echo 'failed to upload output artifact \"report\"'; exit 1", "", "artifacts", "own artifact store"),
        ("", "artifact storage is not configured", "artifacts", "ConfigMap artifact-repositories"),
    ],
)
@pytest.mark.long
def test_a_pod_that_fails_is_explained(smoke, namespace, script, executor_says, part, words):
    def fail(namespace, workflow):
        executor = f"echo -n '{executor_says}' > /dev/termination-log; [ -z '{executor_says}' ]"
        wait = {"name": "wait", "image": TASK_IMAGE, "command": ["bash", "-c", executor]}
        start_pod(namespace, workflow, script=script, beside=[wait])
        namespace("wait", "pod/start", "--for=jsonpath={.status.phase}=Failed", "--timeout=200s")
        set_status(namespace, workflow, phase="Failed")

    with picking_up_first_workflow(namespace, fail):
        found, detail = smoke()
    assert found == part and words in detail


def test_a_pod_that_the_quota_refuses_is_explained(smoke, namespace):
    node = {"type": "Pod", "phase": "Pending", "message": 'pods "start" is forbidden: exceeded quota: team'}
    with picking_up_first_workflow(
        namespace, lambda *where: set_status(*where, phase="Running", nodes={"a": node})
    ):
        assert "raise the namespace's quota" in smoke()[1]


@pytest.mark.long
def test_a_real_stage_that_cannot_use_the_store_is_quoted(smoke, namespace, monkeypatch):
    # The launcher prints each pod's log, which would mix with the command's JSON.
    monkeypatch.setattr("support.kube.print", lambda *_, **__: None, raising=False)
    add_settings(namespace, AWS_ENDPOINT_URL="not an address")
    with picking_up_first_workflow(namespace):
        part, detail = smoke("--image", STAGE_IMAGE)
    assert part == "start" and "AWS_ENDPOINT_URL" in detail
