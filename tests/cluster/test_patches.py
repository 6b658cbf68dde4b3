"""Roles' patches, against Kubernetes' own merge and a real API server."""

import json

import pytest

from lorimer.cluster.jobs import Job
from lorimer.cluster.pod_patch import check_patch, merge_patch
from lorimer.cluster.settings import Role
from lorimer.config.loading import load_config
from support.installations import add_settings
from support.kube import ROOT, TASK_IMAGE, administrators_token, kubeconfig, kubectl

RDMA = ROOT / "examples/gpu/rdma.toml"
SPEC = {
    "containers": [
        {
            "name": "main",
            "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}],
            "resources": {"limits": {"cpu": "1"}, "requests": {"cpu": "1"}},
            "securityContext": {"capabilities": {"drop": ["ALL"], "add": ["KILL"]}},
            "volumeMounts": [{"name": "a", "mountPath": "/a"}],
        }
    ],
    "securityContext": {"runAsNonRoot": True, "fsGroup": 1},
    "volumes": [{"name": "a", "emptyDir": {"medium": "Memory"}}, {"name": "b", "emptyDir": {}}],
    "topologySpreadConstraints": [{"topologyKey": "zone", "maxSkew": 1}],
}


def main(**fields):
    return {"containers": [{"name": "main", **fields}]}


def sort_lists(value):
    if isinstance(value, dict):
        return {key: sort_lists(child) for key, child in value.items()}
    if isinstance(value, list):
        return sorted(map(sort_lists, value), key=lambda item: json.dumps(item, sort_keys=True))
    return value


@pytest.mark.parametrize(
    "patch",
    [
        main(
            env=[{"name": "B", "value": "3"}, {"name": "C", "value": "4"}, {"name": "A", "$patch": "delete"}]
        ),
        main(resources={"limits": {"rdma/a": "1"}}, securityContext={"capabilities": {"add": ["IPC_LOCK"]}}),
        main(volumeMounts=[{"mountPath": "/a", "readOnly": True}, {"name": "a", "mountPath": "/b"}]),
        {"containers": [{"name": "logs", "image": "a"}], "initContainers": [{"name": "b", "image": "b"}]},
        {"volumes": [{"name": "a", "emptyDir": {"sizeLimit": "1Gi"}}, {"name": "b", "$patch": "delete"}]},
        {"volumes": [{"name": "b", "$patch": "delete"}, {"name": "b", "secret": {"secretName": "c"}}]},
        {"topologySpreadConstraints": [{"topologyKey": "zone", "maxSkew": 2}, {"topologyKey": "rack"}]},
        {"securityContext": {"$patch": "replace", "runAsUser": 0}},
        {"securityContext": {"$patch": "delete"}},
        {"securityContext": {"fsGroup": None}},
    ],
)
def test_a_patch_is_merged_as_kubernetes_merges_it(patch):
    pod = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": SPEC})
    options = ("--local", "--type=strategic", "--patch", json.dumps({"spec": patch}), "--output=json")
    theirs = json.loads(kubectl("patch", "-f", "-", *options, input=pod))["spec"]
    assert sort_lists(merge_patch(SPEC, check_patch(patch))) == sort_lists(theirs)


def test_submit_refuses_a_patch_that_the_api_server_would_refuse_or_ignore(
    lorimer, namespace, argo_server, monkeypatch
):
    def submit(*settings):
        where = ("--target=argo", "--host", argo_server, "--image=r/lorimer:1")
        flags = [f"--set=cluster.roles.{setting}" for setting in settings]
        result = lorimer("submit", RDMA, *where, "--namespace", namespace.name, *flags)
        return result.out or result.err

    monkeypatch.setenv("KUBECONFIG", kubeconfig())
    monkeypatch.setenv("ARGO_TOKEN", administrators_token())
    add_settings(namespace)
    refusal = submit()
    assert "IPC_LOCK" in refusal and "privileged profile" in refusal

    kubectl(
        "label", "--overwrite", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=privileged"
    )
    for setting, message in {
        "engine.patch.volumes=[{name='shared-memory', emptyDir={sizeLimit='9Gi'}}]": "/workflows/",
        "rollout.patch.afinity={}": 'unknown field "spec.afinity"',
        "stage.patch.containers=[{name='main', resources={limit={}}}]": "resources.limit",
        "engine.patch.containers=[{name='main', env=[{name='A', value=1}]}]": "cannot unmarshal number",
        "trainer.patch.containers=[{name='main', resources={limits={cpu=4}}}]": "cpu limit of 4",
        "build.patch.containers=[{name='main', volumeMounts=[{name='x', mountPath='/x'}]}]": "Not found",
    }.items():
        assert message in submit(setting)


def test_the_rdma_examples_pod_gets_its_device_and_may_lock_memory(site, namespace):
    kubectl(
        "label", "--overwrite", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=privileged"
    )
    pretended = json.dumps({"status": {"capacity": {"rdma/rdma_shared_device_a": "1"}}})
    kubectl("patch", "node", "node1", "--subresource=status", "--patch", pretended)
    role = Role(cpus=0.001, patch=load_config(RDMA).config.cluster.role("trainer").patch)
    script = "printenv NCCL_NET; grep CapEff /proc/self/status"
    container = {"image": TASK_IMAGE, "args": ["sh", "-c", script]}
    job = Job("rdma", "trainer", "", "", 1, 0, 16, container, role)
    namespace.apply(job.build_manifest(site, {}))
    namespace("wait", "job/rdma", "--for=condition=Complete", "--timeout=120s")
    assert namespace("logs", "job/rdma").split() == ["IB", "CapEff:", f"{1 << 14:016x}"]  # only IPC_LOCK
