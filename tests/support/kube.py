"""The test cluster, as its administrator sees it."""

import base64
import io
import json
import os
import subprocess
import tarfile
import threading
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from support.engines import DELETED, Exit
from support.servers import KEY_ID, SECRET, eventually

ROOT = Path(__file__).parents[2]
CONTROL_PLANE = "10.77.0.1"
TASK_IMAGE = "debian:bookworm"
STAGE_IMAGE = os.environ.get("LORIMER_TEST_IMAGE", "localhost/lorimer:0.1.0")
IDLE_IMAGE = "localhost/idle:local"
STORE = "s3://lorimer/runs"
KEYS = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
_FILES_MARK = "FILES:"


def cluster_folder():
    return Path(os.environ["LORIMER_TEST_CLUSTER"])


def kubeconfig():
    return str(cluster_folder() / "state/kubeconfig")


def kubectl(*words, input=None):
    command = ["kubectl", "--kubeconfig", kubeconfig(), *map(str, words)]
    result = subprocess.run(command, input=input, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr
    return result.stdout


def administrators_token():
    return "Bearer " + kubectl("config", "view", "--raw", "-o", "jsonpath={.users[0].user.token}")


def open_folder(name):
    """For a hostPath volume."""
    folder = cluster_folder() / "state" / name
    folder.mkdir(exist_ok=True)
    folder.chmod(0o777)
    return folder


def containerd(*words):
    command = ["ctr", "-a", cluster_folder() / "state/node/containerd.sock", "-n", "k8s.io", *words]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def install_argo_types():
    """Without a schema: `argo server` checks what it is sent by itself."""
    for kind in ("Workflow", "WorkflowTemplate", "ClusterWorkflowTemplate", "CronWorkflow"):
        install_type("argoproj.io", "v1alpha1", kind)


def install_type(group, version, kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Cluster" if kind.startswith("Cluster") else "Namespaced",
        "names": {"kind": kind, "plural": f"{kind.lower()}s"},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    name = f"{kind.lower()}s.{group}"
    definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    kubectl("apply", "-f", "-", input=json.dumps(definition | {"metadata": {"name": name}, "spec": spec}))
    kubectl("wait", "--for=condition=Established", "crd", name)


def set_gpus(count):
    """The node only pretends to have them."""
    status = json.dumps({"status": {"capacity": {"nvidia.com/gpu": str(count)}}})
    kubectl("patch", "node", "node1", "--subresource=status", "--patch", status)


class Namespace:
    """It enforces Pod Security's baseline, as Kubeflow's profiles do."""

    def __init__(self, overlay=None, name=None):
        self.name = name or f"test-{uuid.uuid4().hex[:8]}"
        labels = {"pod-security.kubernetes.io/enforce": "baseline"}
        self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name, "labels": labels}}
        )
        eventually(lambda: self("get", "serviceaccount", "default"))
        if overlay:
            self("apply", "-k", ROOT / "manifests/overlays" / overlay)

    def __call__(self, *words, input=None):
        return kubectl("--namespace", self.name, *words, input=input)

    def apply(self, thing):
        return json.loads(self("apply", "-f", "-", "-o", "json", input=json.dumps(thing)))

    def get(self, *words):
        return json.loads(self("get", *words, "-o", "json"))

    def ours(self, component, kind="pods"):
        return self.get(kind, "-l", f"app.kubernetes.io/component={component}")["items"]

    def kubeconfig_of(self, account, folder):
        settings = json.loads(kubectl("config", "view", "--raw", "-o", "json"))
        settings["users"][0]["user"] = {"token": self("create", "token", account).strip()}
        (folder / "kubeconfig").write_text(json.dumps(settings))
        return str(folder / "kubeconfig")


class PodLauncher:
    """Runs an engine's containers as pods that a Workflow owns, with the labels that the engines add."""

    def __init__(self, namespace, labels=None):
        self.namespace = namespace
        self.logs = {}
        self.specs = []
        self.name = f"run-{uuid.uuid4().hex[:6]}"
        self._labels = {"workflows.argoproj.io/workflow": self.name, **(labels or {})}
        owner = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow"}
        uid = namespace.apply(owner | {"metadata": {"name": self.name}})["metadata"]["uid"]
        self._owner = owner | {"name": self.name, "uid": uid, "controller": True, "blockOwnerDeletion": True}
        self.run_name = f"{self.name}-{uid[:8]}"

    def end(self, phase):
        status = json.dumps({"status": {"phase": phase}})
        self.namespace("patch", "workflow", self.name, "--type=merge", "--patch", status)

    def __call__(self, container):
        name = f"{self.name}-{container.name}-{len(self.specs)}-{uuid.uuid4().hex[:4]}"
        # Like both engines' launchers, this runs the command and then collects its outputs.
        collect = f"echo; echo {_FILES_MARK}; tar -cz /tmp/outputs 2>/dev/null | base64"
        script = f'mkdir /tmp/outputs; "$@" || exit; {collect}'
        main = container.spec | {
            "name": "main",
            "command": ["bash", "-c", script, "bash", *container.spec["command"]],
            "env": [*container.spec["env"], {"name": "OMP_NUM_THREADS", "value": "1"}],
            # The node has two cores, which a round's stages would ask for several times over.
            "resources": {"requests": container.spec["resources"]["requests"] | {"cpu": "50m"}},
        }
        metadata = {
            "name": name,
            "labels": container.labels | self._labels,
            "annotations": container.annotations,
            "ownerReferences": [self._owner],
        }
        spec = {"restartPolicy": "Never", "containers": [main], **container.pod}
        self.specs.append(
            self.namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        )
        with self._killing_on(container.stop, name):
            phase = self._wait(name)
        if phase == "Deleted":
            return DELETED

        log, _, files = self.namespace("logs", name).partition(_FILES_MARK)
        self.logs[container.name] = self.logs.get(container.name, "") + log
        print(f"--- {' '.join(container.command[1:])[:150]}: {phase}\n{log.strip()}", flush=True)
        if phase != "Succeeded":
            return Exit(self._read_status(name)["state"]["terminated"]["exitCode"])
        with tarfile.open(fileobj=io.BytesIO(base64.b64decode(files))) as archive:
            return {
                f"/{one.name}": archive.extractfile(one).read().decode() for one in archive if one.isfile()
            }

    def _read_status(self, name):
        return self.namespace.get("pod", name)["status"]["containerStatuses"][0]

    @contextmanager
    def _killing_on(self, stop, name):
        """Terminating a run kills its containers, and keeps their pods."""
        has_ended = threading.Event()

        def watch():
            while not has_ended.wait(0.2):
                if stop.is_set():
                    container_id = eventually(lambda: self._read_status(name).get("containerID"))
                    with suppress(subprocess.CalledProcessError):  # it may have ended by itself
                        containerd("tasks", "kill", "--signal=SIGKILL", container_id.split("//")[1])
                    return

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()

    def _wait(self, name):
        watch = [
            "get",
            "pod",
            name,
            "--watch",
            "-o",
            'jsonpath={.status.phase} {.metadata.deletionTimestamp}{"\\n"}',
            "--request-timeout=900s",
        ]
        command = ["kubectl", "--kubeconfig", kubeconfig(), "--namespace", self.namespace.name, *watch]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watching:
            try:
                for phase, *deleted in map(str.split, watching.stdout):
                    if deleted:
                        self.namespace("delete", "pod", name, "--ignore-not-found")
                        return "Deleted"
                    if phase in ("Succeeded", "Failed"):
                        return phase
                raise TimeoutError(name)
            finally:
                watching.kill()
