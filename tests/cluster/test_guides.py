"""Each guide's commands, run in one shell by someone who owns one namespace. Only placeholders are replaced.

`kubectl`, `kfp`, `argo` and `argo server` are real. Kubeflow's API and Argo's controller are stand-ins,
and the trial's MinIO answers at the address of Kubeflow's store.
"""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from minio import Minio

from support.controller import list_submitted, picking_up_first_workflow, store_kubeflow_run
from support.installations import add_owner, make_profile, make_standalone
from support.kube import CONTROL_PLANE, KEYS, ROOT, STAGE_IMAGE, TASK_IMAGE, Namespace, kubectl
from support.kubeflow_api import KubeflowApi
from support.servers import free_ports

pytestmark = pytest.mark.long

SMOKE_PARTS = "cluster store controller start prepare rollout train evaluate publish model"
RELAY = """
import asyncio, sys

async def copy(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    writer.close()

async def relay(reader, writer):
    far_reader, far_writer = await asyncio.open_connection(*sys.argv[1:])
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)

async def main():
    await (await asyncio.start_server(relay, port=3000)).serve_forever()

asyncio.run(main())
"""


@pytest.fixture
def new_namespace():
    made = []

    def create():
        made.append(Namespace())
        return made[-1]

    yield create
    for namespace in made:
        namespace("delete", "services,pods,jobs", "--all", "--wait=false")
        kubectl("delete", "namespace", namespace.name, "--wait=false")


@pytest.fixture
def minio_address(trial):
    address = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
    client = Minio(address, *KEYS.values(), secure=False)
    if not client.bucket_exists("mlpipeline"):
        client.make_bucket("mlpipeline")
    return address


@pytest.fixture
def api():
    with KubeflowApi(CONTROL_PLANE) as server:
        server.on_run = store_kubeflow_run
        yield server


def add_service(namespace, name, port, address):
    """A Service with a pod behind it, so that its port can be forwarded. The pod relays to the address."""
    container = {
        "name": "main",
        "image": TASK_IMAGE,
        "command": ["python3", "-c", RELAY, *address.split(":")],
    }
    container["readinessProbe"] = {"tcpSocket": {"port": 3000}, "periodSeconds": 2, "failureThreshold": 30}
    metadata = {"name": name, "labels": {"app": name}}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    namespace("expose", "pod", name, f"--port={port}", "--target-port=3000")
    namespace("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=300s")


def replace_kubeflow_placeholders(home):
    ui_port, store_port = free_ports(2)
    return {
        r"(?<=-n )kubeflow|(?<=--namespace )kubeflow|(?<=seaweedfs\.)kubeflow": home.name,
        r"\b8080\b": str(ui_port),
        r"\b8333\b": str(store_port),
    }


def build_script(guide, placeholders):
    text = (ROOT / "docs/guides" / guide).read_text().replace("\\\n", "")
    placeholders = {r"registry\.example\.com/team/lorimer:0\.1\.0": STAGE_IMAGE} | placeholders
    lines = ["set -e"]
    for command in re.findall(r"^    (\S.*)", text, re.M):
        for placeholder, value in placeholders.items():
            command = re.sub(placeholder, value, command)
        # doctor fails here, because this node enforces no NetworkPolicy.
        lines.append(f"{command} || true" if command.startswith("lorimer doctor") else command)

        forwarded = re.search(r"port-forward \S+ (\d+):", command)
        if forwarded:  # A person would see when it is ready.
            wait = f"until echo >/dev/tcp/localhost/{forwarded[1]}; do sleep 1; done"
            lines.append(f"timeout 120 bash -c '{wait}' 2>/dev/null")
    return "\n".join(lines)


def follow_guide(guide, placeholders, namespace, kubeconfig, folder):
    """Return what the commands printed, having checked the verdicts of doctor and of the smoke run."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = {"PATH": path, "HOME": str(folder), "KUBECONFIG": kubeconfig, "OMP_NUM_THREADS": "1"}
    variables |= {"HF_HUB_OFFLINE": "1", "AWS_EC2_METADATA_DISABLED": "true"}
    command = ["bash", "-c", build_script(guide, placeholders)]
    with picking_up_first_workflow(namespace), (folder / "printed").open("w") as file:
        shell = subprocess.Popen(
            command, cwd=ROOT, env=variables, stdout=file, stderr=file, start_new_session=True
        )
        try:
            shell.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)

    printed = (folder / "printed").read_text()
    print(printed)
    assert shell.returncode == 0
    verdicts = re.findall(r"^(\w+) +(ok|failed) ", printed, re.M)
    assert {part for part, verdict in verdicts if verdict == "failed"} <= {"sandbox", "network"}
    assert sorted(verdicts[-10:]) == sorted((part, "ok") for part in SMOKE_PARTS.split())
    return printed


def assert_the_kfp_command_was_accepted(api):
    assert [run["display_name"] for run in api.runs] == ["lorimer-smoke", "quickstart", "lorimer"]
    assert api.runs[-1]["runtime_config"]["parameters"]["rounds"] == 3
    assert [schedule["status"] for schedule in api.schedules] == ["ENABLED"]


def test_the_standalone_guide(new_namespace, api, minio_address, tmp_path):
    home = new_namespace()
    make_standalone(home)
    add_service(home, "seaweedfs", 9000, minio_address)
    add_service(home, "ml-pipeline-ui", 80, api.url.removeprefix("http://"))
    api.own_namespace = home.name
    api.health_from_ui = {"apiServerReady": True}

    placeholders = replace_kubeflow_placeholders(home)
    printed = follow_guide("kfp-standalone.md", placeholders, home, add_owner(home, tmp_path), tmp_path)
    assert "ready for standalone Kubeflow Pipelines 2.17.0 to run stages as pipeline-runner" in printed
    assert_the_kfp_command_was_accepted(api)


def test_the_multi_user_guide(new_namespace, api, minio_address, tmp_path):
    def list_profiles(token):
        review = {
            "apiVersion": "authentication.k8s.io/v1",
            "kind": "TokenReview",
            "spec": {"token": token or "-"},
        }
        status = json.loads(kubectl("create", "-f", "-", "-o", "json", input=json.dumps(review)))["status"]
        return [status["user"]["username"].split(":")[2]] if status.get("authenticated") else None

    home = new_namespace()
    profile = new_namespace()
    make_profile(profile)
    add_service(home, "seaweedfs", 9000, minio_address)
    home("create", "role", "forward", "--verb=get,list,create", "--resource=services,pods,pods/portforward")
    home("create", "rolebinding", "forward", "--role=forward", f"--serviceaccount={profile.name}:person")
    api.is_multi_user = True
    api.list_profiles = list_profiles

    placeholders = {r"https://kubeflow\.example\.com": api.url, r"\bteam\b": profile.name}
    placeholders |= replace_kubeflow_placeholders(home)
    printed = follow_guide("kubeflow.md", placeholders, profile, add_owner(profile, tmp_path), tmp_path)
    assert "ready for multi-user Kubeflow Pipelines 2.17.0 to run stages as default-editor" in printed
    assert_the_kfp_command_was_accepted(api)


def test_the_argo_guide(new_namespace, argo_server, minio_address, tmp_path):
    namespace = new_namespace()
    placeholders = {
        r"\bteam\b": namespace.name,
        "YOUR_KEY_ID": KEYS["AWS_ACCESS_KEY_ID"],
        "YOUR_SECRET": KEYS["AWS_SECRET_ACCESS_KEY"],
        r"https://s3\.example\.com": f"http://{minio_address}",
        "s3://bucket": "s3://lorimer",
        r"argo\.example\.com:443": f"{argo_server.removeprefix('http://')} ARGO_SECURE=false",
    }
    printed = follow_guide("argo.md", placeholders, namespace, add_owner(namespace, tmp_path), tmp_path)
    assert re.search(r"ready for Argo Workflows v\d\S+ to run stages as lorimer", printed)
    assert "its rights; warning: nothing goes to MLflow" in printed
    assert len(list_submitted(namespace)) == 3
