"""This module tests whether a cluster enforces NetworkPolicy.

A cluster accepts the policies whether or not it enforces them, so the only test is to try a connection.
"""

import time
import uuid
from contextlib import suppress

from lorimer.cluster.api import Json, KubernetesApi
from lorimer.cluster.pod_state import PULL_TIMEOUT_SECONDS, read_pod_state
from lorimer.cluster.roles import apply_role
from lorimer.cluster.settings import ClusterConfig
from lorimer.cluster.stage_pod import make_labels
from lorimer.core.errors import InfrastructureError, LorimerError

_PORT = 8000
_TIMEOUT_SECONDS = 300
_BLOCKED_EXIT_CODE = 3
_SERVER_SCRIPT = f"""
import socket
both = socket.has_dualstack_ipv6()
family = socket.AF_INET6 if both else socket.AF_INET
server = socket.create_server(("", {_PORT}), family=family, dualstack_ipv6=both)
while True:
    server.accept()[0].close()
"""
# It sleeps first, because some nodes apply a policy a few seconds after the pod has started.
_CLIENT_SCRIPT = f"""
import socket, sys, time
time.sleep(5)
for _ in range(3):
    try:
        socket.create_connection((sys.argv[1], {_PORT}), 3)
        sys.exit(0)
    except OSError:
        time.sleep(1)
sys.exit({_BLOCKED_EXIT_CODE})
"""


def is_network_policy_enforced(api: KubernetesApi, image: str, cluster: ClusterConfig) -> bool:
    """Start a server pod and two clients, and tell whether the one labelled as a sandbox is blocked.

    The other client has no such labels. It shows that the server can be reached at all.
    """
    test_id = uuid.uuid4().hex[:12]
    test_labels = {"lorimer/doctor": test_id, "sidecar.istio.io/inject": "false"}
    role = cluster.role("rollout").model_copy(update={"labels": {}, "volumes": []})

    def start_pod(purpose: str, labels: dict[str, str], script: str, *arguments: str) -> str:
        name = f"lorimer-doctor-{purpose}-{test_id}"
        pod = {
            "metadata": {"name": name, "labels": labels | test_labels},
            "spec": _build_pod_spec(image, ["python3", "-c", script, *arguments]),
        }
        api.create("pods", apply_role(pod, role))
        return name

    try:
        server = start_pod("target", {}, _SERVER_SCRIPT)
        address = _wait_for_phase(api, server, ("Running",))["status"]["podIP"]
        plain_client = start_pod("plain", {}, _CLIENT_SCRIPT, address)
        sandbox_client = start_pod("sandbox", make_labels("sandbox"), _CLIENT_SCRIPT, address)
        plain_exit_code = _wait_for_exit_code(api, plain_client)
        sandbox_exit_code = _wait_for_exit_code(api, sandbox_client)
    finally:
        with suppress(LorimerError):
            api.delete_pods(test_labels)

    if sandbox_exit_code == 0:
        return False
    if sandbox_exit_code == _BLOCKED_EXIT_CODE and plain_exit_code == 0:
        return True
    raise InfrastructureError(
        "could not tell: no pod of this namespace could call the one that was listening"
    )


def _build_pod_spec(image: str, command: list[str]) -> Json:
    container = {
        "name": "main",
        "image": image,
        "command": command,
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return {
        "restartPolicy": "Never",
        "activeDeadlineSeconds": 2 * _TIMEOUT_SECONDS,
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "containers": [container],
    }


def _wait_for_exit_code(api: KubernetesApi, name: str) -> int | None:
    return read_pod_state(_wait_for_phase(api, name, ("Succeeded", "Failed"))).exit_code


def _wait_for_phase(api: KubernetesApi, name: str, phases: tuple[str, ...]) -> Json:
    """Poll a pod until it is in one of these phases, and return it."""
    started = time.monotonic()
    while True:
        pod = api.get("pods", name)
        state = read_pod_state(pod)
        # A pod's phase changes a moment after its container has exited.
        is_about_to_end = state.exit_code is not None and "Failed" in phases
        if pod["status"]["phase"] in phases or is_about_to_end:
            return pod

        failure = state.ended or state.never_started
        timeout = PULL_TIMEOUT_SECONDS if state.unpulled_image else _TIMEOUT_SECONDS
        if failure or time.monotonic() - started > timeout:
            reason = failure or state.pull_failure or state.unschedulable or "it stayed pending"
            raise InfrastructureError(
                f"could not tell: a pod did not run ({reason[:300]}); --image names one with python3"
            )
        time.sleep(1)
