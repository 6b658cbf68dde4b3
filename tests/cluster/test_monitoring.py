"""A real Prometheus finds pods by the PodMonitor's rules. No operator runs, so the test passes them on."""

import re

import yaml

from lorimer.cluster.stage_pod import make_labels
from lorimer.metrics.address import POD_PORT
from support.kube import IDLE_IMAGE, ROOT, Namespace, kubeconfig, kubectl
from support.prometheus import prometheus
from support.servers import eventually

MONITORING = ROOT / "manifests/monitoring"
# Argo and Kubeflow put a container of their own beside a stage's.
CONTAINERS = {"stage": ["wait", "main"], "engine": ["engine"], "trainer": ["trainer"], "sandbox": ["main"]}


def describe_job(namespace):
    monitor = yaml.safe_load((MONITORING / "pod-monitor.yaml").read_text())["spec"]
    selector = [f"{key}={value}" for key, value in monitor["selector"]["matchLabels"].items()]
    selector += [
        f"{one['key']} in ({','.join(one['values'])})" for one in monitor["selector"]["matchExpressions"]
    ]
    discovery = {
        "role": "pod",
        "kubeconfig_file": kubeconfig(),
        "namespaces": {"names": [namespace.name]},
        "selectors": [{"role": "pod", "label": ",".join(selector)}],
    }
    rules = [
        {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in rule.items()}
        for rule in monitor["podMetricsEndpoints"][0]["relabelings"]
    ]
    return {"kubernetes_sd_configs": [discovery], "relabel_configs": rules}


def test_each_pod_but_a_sandbox_is_one_target(tmp_path):
    namespace = Namespace()
    try:
        namespace("apply", "-f", MONITORING / "network.yaml")
        for component, names in CONTAINERS.items():
            metadata = {"name": component, "labels": make_labels(component)}
            spec = {"containers": [{"name": name, "image": IDLE_IMAGE} for name in names]}
            namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        namespace("wait", "--for=condition=Ready", "pod", "--all", "--timeout=120s")
        expected = [
            (component, f"{namespace.get('pod', component)['status']['podIP']}:{POD_PORT}")
            for component in ("engine", "stage", "trainer")
        ]

        with prometheus(tmp_path, describe_job(namespace)) as ask:
            targets = eventually(lambda: ask("targets")["activeTargets"], seconds=60)
        found = [(target["labels"]["component"], target["labels"]["instance"]) for target in targets]
        assert sorted(found) == expected
    finally:
        kubectl("delete", "namespace", namespace.name, "--wait=false")
