"""The objects that each orchestrator's own manifests leave in a cluster, as far as Lorimer looks at them."""

from support.kube import KEYS

PROFILE_LABELS = ("pipelines.kubeflow.org/enabled=true", "app.kubernetes.io/part-of=kubeflow-profile")


def literals(values):
    return [f"--from-literal={name}={value}" for name, value in values.items()]


def _add_store_keys(namespace):
    keys = {"accesskey": KEYS["AWS_ACCESS_KEY_ID"], "secretkey": KEYS["AWS_SECRET_ACCESS_KEY"]}
    namespace("create", "secret", "generic", "mlpipeline-minio-artifact", *literals(keys))


def make_standalone(namespace):
    namespace("create", "serviceaccount", "pipeline-runner")
    namespace("create", "service", "clusterip", "ml-pipeline", "--clusterip=None")
    _add_store_keys(namespace)


def make_profile(namespace):
    namespace("label", "namespace", namespace.name, *PROFILE_LABELS)
    namespace("create", "serviceaccount", "default-editor")
    root = f"minio://mlpipeline/private-artifacts/{namespace.name}/v2/artifacts"
    namespace("create", "configmap", "kfp-launcher", *literals({"defaultPipelineRoot": root}))
    _add_store_keys(namespace)


def add_owner(namespace, folder):
    """Return the kubeconfig of someone with all rights in this namespace, and none in any other."""
    namespace("create", "serviceaccount", "person")
    account = f"--serviceaccount={namespace.name}:person"
    namespace("create", "rolebinding", "person", "--clusterrole=admin", account)
    rule = {"apiGroups": ["argoproj.io"], "resources": ["*"], "verbs": ["*"]}
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": "workflows"}}
    namespace.apply(role | {"rules": [rule]})
    namespace("create", "rolebinding", "workflows", "--role=workflows", account)
    return namespace.kubeconfig_of("person", folder)


def add_settings(namespace, keys=KEYS, **settings):
    """What a user adds for Lorimer, besides an overlay."""
    namespace("delete", "configmap/lorimer-settings", "secret/lorimer-credentials", "--ignore-not-found")
    namespace("create", "configmap", "lorimer-settings", *literals({"LORIMER_STORE": "s3://a/b"} | settings))
    namespace("create", "secret", "generic", "lorimer-credentials", *literals(keys))
