"""What `submit` and `doctor` refuse under each orchestrator, before anything is uploaded or started."""

import pytest

from lorimer.api.doctor import check_cluster, run_check
from support.installations import add_owner, add_settings, make_profile, make_standalone
from support.kube import KEYS, ROOT, TASK_IMAGE, Namespace, administrators_token, kubeconfig, kubectl
from support.kubeflow_api import TOKEN, KubeflowApi
from support.servers import free_ports, process
from support.tasks import make_task


@pytest.fixture(autouse=True)
def signed_in(monkeypatch):
    monkeypatch.setenv("KUBECONFIG", kubeconfig())
    monkeypatch.setenv("ARGO_TOKEN", administrators_token())
    monkeypatch.setenv("KF_PIPELINES_TOKEN", TOKEN)


@pytest.fixture
def api(namespace):
    with KubeflowApi() as server:
        server.list_profiles = {TOKEN: [namespace.name]}.get
        yield server


@pytest.fixture
def home():
    """The orchestrator's own namespace. Other tests would see what is in it, so that goes at once."""
    made = Namespace()
    yield made
    made("delete", "services,pods", "--all")
    kubectl("delete", "namespace", made.name, "--wait=false")


@pytest.fixture
def submit(lorimer):
    def call(target, host, *words):
        where = ("--target", target, "--host", host, "--image", "r/lorimer:1")
        return lorimer("submit", ROOT / "examples/quickstart.toml", *where, *words)

    return call


def apply_overlay(namespace, overlay):
    namespace("apply", "-k", ROOT / "manifests/overlays" / overlay)


def ask_doctor(namespace):
    """With no server named."""
    result = run_check("cluster", lambda: check_cluster(None, namespace.name, None, None))
    return f"{result.status}: {result.detail}"


def test_a_standalone_kubeflow_runs_only_in_its_own_namespace(submit, api, namespace, home):
    make_standalone(home)
    apply_overlay(namespace, "kubeflow")
    add_settings(namespace)
    elsewhere = f"in its own namespace, {home.name}, and not in {namespace.name}"
    assert elsewhere in submit("kfp", api.url, "--namespace", namespace.name).err
    assert elsewhere in ask_doctor(namespace)

    unprepared = submit("kfp", api.url).err
    assert f"in the namespace {home.name}: there is no RoleBinding" in unprepared and not api.created

    apply_overlay(home, "argo")
    add_settings(home)
    assert "add pipeline-runner to the RoleBinding" in submit("kfp", api.url).err
    apply_overlay(home, "kubeflow")
    accepted = submit("kfp", api.url)
    assert accepted.code == 0 and f"namespace {home.name}, as pipeline-runner" in accepted.err
    assert ask_doctor(home).startswith(f"ok: the namespace {home.name} is ready for standalone")


def test_a_multi_user_kubeflow_needs_a_profile_and_a_folder_that_its_keys_may_use(
    submit, api, namespace, tmp_path, monkeypatch
):
    def submit_here(*words):
        return submit("kfp", api.url, "--namespace", namespace.name, *words)

    api.is_multi_user = True
    apply_overlay(namespace, "kubeflow")
    add_settings(namespace, LORIMER_STORE=f"s3://mlpipeline/private-artifacts/{namespace.name}-other")
    monkeypatch.setenv("KUBECONFIG", add_owner(namespace, tmp_path))
    assert "is not a Kubeflow profile" in submit_here().err

    make_profile(namespace)
    own = f"s3://mlpipeline/private/{namespace.name}"
    assert f"choose a folder under {own}/" in submit_here().err and "may not use" in ask_doctor(namespace)

    add_settings(namespace, LORIMER_STORE=own)
    assert "may not use s3://mlpipeline/runs/a" in submit_here("--out=s3://mlpipeline/runs/a").err
    monkeypatch.setenv("LORIMER_STORE", "s3://mlpipeline/uploads")
    assert (
        "may not use s3://mlpipeline/uploads" in submit_here(f"--set=tasks={make_task(tmp_path / 'a')}").err
    )
    assert not api.created
    assert submit_here().code == 0 and "ready for multi-user" in ask_doctor(namespace)

    add_settings(namespace, KEYS | {"AWS_ACCESS_KEY_ID": "another"})
    assert submit_here().code == 0
    namespace(
        "label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted", "--overwrite"
    )
    assert "restricted profile refuses rollout pods" in submit_here().err


def test_a_run_that_may_fill_kubeflows_volume_is_warned_of(lorimer, namespace, tiny_model):
    def warn(episodes):
        settings = (f"--set=model={tiny_model}", f"--set=evaluation.episodes={episodes}")
        where = ("--target=kfp", "--namespace", namespace.name, "--dry-run")
        result = lorimer("submit", ROOT / "examples/quickstart.toml", *where, *settings)
        assert result.code == 0, result.err
        return result.err

    make_profile(namespace)
    apply_overlay(namespace, "kubeflow")
    store = "s3://mlpipeline/shared/runs"
    add_settings(namespace, LORIMER_STORE=store, AWS_ENDPOINT_URL="http://seaweedfs.kubeflow:9000")
    assert "holds 20 GiB" in warn(100_000) and "GiB" not in warn(100)

    spec = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "50Gi"}},
        "storageClassName": "no",
    }
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "seaweedfs-pvc"}}
    namespace.apply(claim | {"spec": spec})
    add_settings(namespace, LORIMER_STORE=store, AWS_ENDPOINT_URL="http://seaweedfs:9000")
    assert "GiB" not in warn(100_000) and "holds 50 GiB" in warn(1_000_000)


def test_argos_controller_must_watch_the_namespace_and_have_an_artifact_repository(
    submit, argo_server, namespace, home
):
    def install_controller(*flags):
        home("delete", "pods", "--all")
        spec = {"schedulerName": "none", "containers": [{"name": "main", "image": TASK_IMAGE, "args": flags}]}
        metadata = {"name": "controller", "labels": {"app": "workflow-controller"}}
        home.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})

    def submit_here():
        return submit("argo", argo_server, "--namespace", namespace.name)

    add_settings(namespace)
    home("create", "configmap", "workflow-controller-configmap")
    install_controller("--namespaced")
    assert f"controller watches only {home.name}" in submit_here().err

    install_controller("--namespaced=true", "--managed-namespace", namespace.name)
    assert "no default artifact repository" in ask_doctor(namespace)
    assert not namespace.get("workflows")["items"]
    namespace("apply", "-f", ROOT / "manifests/overlays/trial/artifacts.yaml")
    assert submit_here().code == 0

    namespace("delete", "configmap", "artifact-repositories")
    home("create", "configmap", "other", "--from-literal=artifactRepository=s3: {}")
    install_controller("--configmap=other")
    assert ask_doctor(namespace).startswith("ok")
    apply_overlay(namespace, "kubeflow")
    assert "apply manifests/overlays/argo" in submit_here().err


def test_an_argo_server_for_one_namespace_refuses_another(submit, argo_server, namespace):
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = ["argo", "server", "--secure=false", "--auth-mode=client", f"--port={port}", "--namespaced"]
    with process([*command, "--loglevel=error"], f"{url}/api/v1/version", KUBECONFIG=kubeconfig()):
        refused = submit("argo", url, "--namespace", namespace.name)
    assert refused.code == 2 and "watches only the namespace default" in refused.err


def test_what_a_user_may_not_read_is_left_unchecked(submit, argo_server, namespace, tmp_path, monkeypatch):
    assert "there is no namespace absent" in submit("argo", argo_server, "--namespace", "absent").err
    monkeypatch.setenv("KUBECONFIG", namespace.kubeconfig_of("default", tmp_path))
    result = submit("argo", argo_server, "--namespace", namespace.name)
    assert result.code == 0 and "the rights of lorimer are not checked" in result.err
