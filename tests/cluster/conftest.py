import os

import pytest
from mlflow import MlflowClient

from lorimer.cluster.api import KubernetesApi
from lorimer.cluster.stage_pod import StagePod
from support.kube import (
    CONTROL_PLANE,
    KEYS,
    ROOT,
    STAGE_IMAGE,
    STORE,
    TASK_IMAGE,
    Namespace,
    containerd,
    install_argo_types,
    kubeconfig,
    kubectl,
    open_folder,
    set_gpus,
)
from support.servers import free_ports, process


@pytest.fixture(scope="session", autouse=True)
def argo_types():
    install_argo_types()


@pytest.fixture
def namespace():
    made = Namespace("argo")
    yield made
    made("delete", "pods,jobs", "--all", "--wait=false")
    kubectl("delete", "namespace", made.name, "--wait=false")


@pytest.fixture
def site(namespace, tmp_path):
    """This process as a stage: our service account's rights, and an idle pod to stand for it."""
    spec = {"schedulerName": "none", "containers": [{"name": "main", "image": TASK_IMAGE}]}
    pod = namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "stage"}, "spec": spec})
    api = KubernetesApi.from_kubeconfig(namespace.kubeconfig_of("lorimer", tmp_path), namespace.name)
    return StagePod(api, "stage", pod["metadata"]["uid"], CONTROL_PLANE, STAGE_IMAGE)


@pytest.fixture(scope="session")
def argo_server(argo_types):
    """It acts with each caller's own token."""
    (port,) = free_ports(1)
    command = ["argo", "server", "--secure=false", "--auth-mode=client", f"--port={port}", "--loglevel=error"]
    Namespace(name="default").apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "workflow-controller-configmap"}}
    )
    with process(
        [*command, "--kubeconfig", kubeconfig()],
        f"http://127.0.0.1:{port}/api/v1/version",
        KUBECONFIG=kubeconfig(),
    ):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def trial():
    """As docs/reference/cluster.md sets it up. This node has no storage class, and one pretended GPU."""
    namespace = Namespace(name="lorimer")
    namespace.apply(
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": "lorimer-credentials"},
            "stringData": KEYS,
        }
    )
    for name, size in (("minio", "50Gi"), ("mlflow", "5Gi")):
        spec = {
            "capacity": {"storage": size},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": str(open_folder(name))},
        }
        namespace.apply(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}
        )
    namespace("apply", "-k", ROOT / "manifests/overlays/trial")
    namespace("rollout", "status", "deployment/lorimer-minio", "deployment/lorimer-mlflow", "--timeout=400s")
    set_gpus(1)
    containerd("images", "tag", "--force", STAGE_IMAGE, f"{STAGE_IMAGE}-cuda")
    address = namespace.get("service", "lorimer-minio")["spec"]["clusterIP"]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            **KEYS,
            "AWS_ENDPOINT_URL": f"http://{address}:9000",
            "LORIMER_STORE": STORE,
        }.items():
            patch.setenv(name, value)
        yield namespace


@pytest.fixture(scope="module")
def mlflow(trial):
    (port,) = free_ports(1)
    forward = [
        "kubectl",
        "--kubeconfig",
        kubeconfig(),
        "-n",
        trial.name,
        "port-forward",
        "service/lorimer-mlflow",
    ]
    # Without a home, kubectl would keep its cache in the working directory.
    with process([*forward, f"{port}:5000"], f"http://127.0.0.1:{port}/health", HOME=os.environ["HOME"]):
        yield MlflowClient(*[f"http://127.0.0.1:{port}"] * 2)


def pytest_configure(config):
    config.addinivalue_line("markers", "long: is slow or needs the stage image; CI leaves these out")
