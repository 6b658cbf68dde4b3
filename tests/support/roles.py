"""A config that gives every role every key, and what a namespace needs for it."""

import json

import certifi

from support.kube import kubectl

ROLES = """
[cluster]
secrets = ["private"]
[cluster.roles.all]
tolerations = [{ key = "example.com/batch", operator = "Exists", effect = "NoExecute", seconds = 0 }]
node_selector = { "kubernetes.io/os" = "linux" }
priority_class = "night"
runtime_class = "plain"
labels = { "example.com/queue" = "night" }
pull_secrets = ["registry"]
ca_bundle = "authorities/bundle.pem"
[cluster.roles.stage]
volumes = [{ path = "/notes/stage", config_map = "notes" }]
[cluster.roles.trainer]
service_account = "gpus"
model_cache = "models"
volumes = [{ path = "/notes/trainer", config_map = "notes" }]
[cluster.roles.engine]
service_account = "gpus"
volumes = [{ path = "/notes/engine", config_map = "notes" }]
[cluster.roles.rollout]
volumes = [{ path = "/notes/rollout", config_map = "notes" }]
[cluster.roles.build]
volumes = [{ path = "/notes/build", config_map = "notes" }]
"""


def assert_is_dressed(pod, role, is_kubeflows=False):
    spec = pod["spec"]
    labels = pod["metadata"]["labels"]
    container = spec["containers"][0]
    assert {
        "key": "example.com/batch",
        "operator": "Exists",
        "effect": "NoExecute",
        "tolerationSeconds": 0,
    } in spec["tolerations"]
    assert spec["nodeSelector"] == {"kubernetes.io/os": "linux"} and labels["example.com/queue"] == "night"
    assert is_kubeflows or (spec["priorityClassName"], spec["runtimeClassName"]) == ("night", "plain")
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert {"name": "SSL_CERT_FILE", "value": "/etc/lorimer/authorities/bundle.pem"} in container["env"]
    assert [one["mountPath"] for one in container["volumeMounts"] if "notes" in one["mountPath"]] == [
        f"/notes/{role}"
    ]
    assert (spec.get("serviceAccountName") == "gpus") == (role in ("trainer", "engine"))


def furnish(namespace, folder, secrets):
    """`folder` is for the model cache, and must be writable from the node."""
    night = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 0}
    plain = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "runc"}
    size = {"accessModes": ["ReadWriteOnce"], "storageClassName": namespace.name}
    volume = size | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}}
    for name, thing in (
        ("night", night),
        ("plain", plain),
        (f"models-{namespace.name}", {"apiVersion": "v1", "kind": "PersistentVolume", "spec": volume}),
    ):
        kubectl("apply", "-f", "-", input=json.dumps(thing | {"metadata": {"name": name}}))
    claim = size | {"resources": {"requests": {"storage": "1Gi"}}}
    for kind, name, content in (
        ("PersistentVolumeClaim", "models", {"spec": claim}),
        ("ServiceAccount", "gpus", {}),
        ("ConfigMap", "notes", {"data": {"word": "plum"}}),
        ("ConfigMap", "authorities", {"data": {"bundle.pem": _one_authority()}}),
        ("Secret", "private", {"stringData": secrets}),
        (
            "Secret",
            "registry",
            {"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": "{}"}},
        ),
    ):
        namespace.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **content})


def _one_authority():
    return "".join(certifi.contents().partition("-----END CERTIFICATE-----\n")[:2])
