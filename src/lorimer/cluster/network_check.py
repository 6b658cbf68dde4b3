"""Whether a cluster enforces NetworkPolicy. It accepts the objects either way, so only trying can tell."""

import time
import uuid
from contextlib import suppress

from lorimer.cluster.api import Json, KubernetesApi
from lorimer.cluster.pod_state import PULL_TIMEOUT_SECONDS, read_pod_state
from lorimer.cluster.roles import apply_role
from lorimer.cluster.settings import ClusterConfig
from lorimer.cluster.stage_pod import make_labels
from lorimer.core.errors import InfrastructureError, LorimerError

_PORT, _SECONDS, _BLOCKED = 8000, 300, 3
_LISTEN = f"""
import socket
both = socket.has_dualstack_ipv6()
family = socket.AF_INET6 if both else socket.AF_INET
server = socket.create_server(("", {_PORT}), family=family, dualstack_ipv6=both)
while True: server.accept()[0].close()
"""
# Some nodes apply a policy a few seconds after the pod has started.
_CALL = f"""
import socket, sys, time
time.sleep(5)
for _ in range(3):
    try: socket.create_connection((sys.argv[1], {_PORT}), 3); sys.exit(0)
    except OSError: time.sleep(1)
sys.exit({_BLOCKED})
"""


def is_network_policy_enforced(api: KubernetesApi, image: str, cluster: ClusterConfig) -> bool:
    """Two pods call a third: one labelled as a rollout pod, and one that shows that the call can be made."""
    own = {"lorimer/doctor": uuid.uuid4().hex[:12], "sidecar.istio.io/inject": "false"}

    def start(name: str, script: str, labels: dict[str, str], *arguments: str) -> str:
        container = {
            "name": "main",
            "image": image,
            "command": ["python3", "-c", script, *arguments],
            "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
        spec = {
            "restartPolicy": "Never",
            "activeDeadlineSeconds": 2 * _SECONDS,
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "containers": [container],
        }
        name = f"lorimer-doctor-{name}-{own['lorimer/doctor']}"
        role = cluster.role("rollout").model_copy(update={"labels": {}, "volumes": []})
        api.create(
            "pods", apply_role({"metadata": {"name": name, "labels": labels | own}, "spec": spec}, role)
        )
        return name

    try:
        address = _wait(api, start("target", _LISTEN, {}), ("Running",))["status"]["podIP"]
        callers = [
            start("plain", _CALL, {}, address),
            start("sandbox", _CALL, make_labels("sandbox"), address),
        ]
        plain, sandbox = (
            read_pod_state(_wait(api, name, ("Succeeded", "Failed"))).exit_code for name in callers
        )
    finally:
        with suppress(LorimerError):
            api.delete_pods(own)
    if sandbox != 0 and (plain, sandbox) != (0, _BLOCKED):
        raise InfrastructureError(
            "could not tell: no pod of this namespace could call the one that was listening"
        )
    return sandbox == _BLOCKED


def _wait(api: KubernetesApi, name: str, phases: tuple[str, ...]) -> Json:
    started = time.monotonic()
    while (pod := api.get("pods", name))["status"]["phase"] not in phases:
        state, waited = read_pod_state(pod), time.monotonic() - started
        if state.exit_code is not None and "Failed" in phases:  # the phase follows a moment later
            return pod
        if (
            state.ended
            or state.never_started
            or waited > (PULL_TIMEOUT_SECONDS if state.unpulled_image else _SECONDS)
        ):
            why = (
                state.ended
                or state.never_started
                or state.pull_failure
                or state.unschedulable
                or "it stayed pending"
            )
            raise InfrastructureError(
                f"could not tell: a pod did not run ({why[:300]}); --image names one with python3"
            )
        time.sleep(1)
    return pod
