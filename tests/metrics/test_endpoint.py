"""Where metrics are served, who can reach them, and what is counted."""

import asyncio
import os
import socket
from pathlib import Path

import pytest
import yaml
from prometheus_client import generate_latest

from lorimer.cluster.jobs import Job
from lorimer.cluster.settings import Role
from lorimer.cluster.stage_pod import StagePod
from lorimer.core.errors import InfrastructureError, InputError
from lorimer.gateway.conversation import Message, Request
from lorimer.gateway.recording import Budget, BudgetSpent
from lorimer.metrics.address import POD_PORT, Address, find_address, shift_port
from lorimer.metrics.endpoint import serve_metrics
from lorimer.metrics.engine import pass_on_vllm_metrics
from lorimer.metrics.gateway import count_episodes
from lorimer.metrics.registry import REGISTRY
from support.listeners import listening
from support.models import scripted_gateway
from support.prometheus import read_samples

MANIFESTS = Path(__file__).parents[2] / "manifests"


def read_now():
    return read_samples(generate_latest(REGISTRY).decode())


def changes_since(before):
    changes = {name: value - before.get(name, 0) for name, value in read_now().items()}
    is_count = ("lorimer_episodes", "lorimer_model_calls", "lorimer_prompt", "lorimer_completion")
    return {name: change for name, change in changes.items() if change and name.startswith(is_count)}


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({}, None),
        ({"LORIMER_METRICS_PORT": "9100"}, Address("127.0.0.1", 9100)),
        ({"LORIMER_POD_IP": "127.0.0.2"}, Address("127.0.0.2", POD_PORT)),
        (
            {"LORIMER_POD_IP": "127.0.0.2", "LORIMER_METRICS_PORT": "tcp://a:1"},
            Address("127.0.0.2", POD_PORT),
        ),
        ({"LORIMER_METRICS_HOST": "127.0.0.3", "LORIMER_METRICS_PORT": "0"}, None),
    ],
)
def test_only_a_pod_listens_without_being_asked(monkeypatch, variables, address):
    monkeypatch.setattr(os, "environ", variables)
    assert find_address() == address
    assert shift_port(2) == ({"LORIMER_METRICS_PORT": str(address.port + 2)} if address else {})


@pytest.mark.parametrize("port", ["http", "-1", "70000"])
def test_a_wrong_port_is_refused(monkeypatch, port):
    monkeypatch.setenv("LORIMER_METRICS_PORT", port)
    with pytest.raises(InputError, match="LORIMER_METRICS_PORT should be a port"):
        serve_metrics()


def test_a_port_in_use_is_only_a_warning(monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("LORIMER_METRICS_PORT", str(taken.getsockname()[1]))
        serve_metrics()
    assert "serves no metrics" in capsys.readouterr().err


def test_a_jobs_pods_listen_on_their_own_address_and_can_opt_out_of_scraping():
    def build_pod(role):
        job = Job("a", "engine", "", "", 1, 0, 1024, {"args": []}, role)
        return job.build_manifest(StagePod(None, "stage", "1", "", "image"), {})["spec"]["template"]

    pod = build_pod(Role())
    assert pod["metadata"]["annotations"]["prometheus.io/port"] == str(POD_PORT)
    host = {"name": "LORIMER_METRICS_HOST", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    assert host in pod["spec"]["containers"][0]["env"]
    annotations = build_pod(Role(annotations={"prometheus.io/scrape": "false"}))["metadata"]["annotations"]
    assert annotations["prometheus.io/scrape"] == "false"


def test_the_port_is_open_only_to_prometheus_and_to_pods_that_run_no_tasks_code():
    files = [MANIFESTS / "base/network.yaml", MANIFESTS / "monitoring/network.yaml"]
    policies = [policy["spec"] for file in files for policy in yaml.safe_load_all(file.read_text())]
    rules = [rule for policy in policies for rule in policy.get("ingress", [])]
    sources = [
        source
        for rule in rules
        if "ports" not in rule or {"port": POD_PORT} in rule["ports"]
        for source in rule["from"]
    ]
    monitoring = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
    sources.remove(monitoring)
    components = {name for one in sources for name in one["podSelector"]["matchExpressions"][0]["values"]}
    assert components == {"stage", "trainer", "engine"}


def test_a_repeated_call_counts_once_and_a_call_beyond_the_budget_is_refused():
    recording = scripted_gateway(["Hello."], budget=Budget(calls=1)).open_episode(0)
    before = read_now()

    async def call_three_times():
        for _ in range(2):
            reply = await recording.complete(Request([Message("user", "Hi.")]))
        with pytest.raises(BudgetSpent):
            await recording.complete(Request([Message("user", "Again.")]))
        return reply

    reply = asyncio.run(call_three_times())
    assert changes_since(before) == {
        "lorimer_model_calls_total complete": 1,
        "lorimer_model_calls_total refused": 1,
        "lorimer_prompt_tokens_total": reply.prompt_tokens,
        "lorimer_completion_tokens_total": reply.completion_tokens,
    }


@pytest.mark.parametrize(
    ("error", "outcome"), [(InfrastructureError, "error"), (asyncio.CancelledError, "cancelled")]
)
def test_an_episode_that_gets_no_score_stops_counting_as_running(error, outcome):
    before = read_now()

    @count_episodes
    async def run():
        assert changes_since(before) == {"lorimer_episodes_running": 1}
        raise error

    with pytest.raises(error):
        asyncio.run(run())
    assert changes_since(before) == {f"lorimer_episodes_total {outcome}": 1}


def test_vllms_metrics_are_passed_on_without_its_process_or_its_adapters_names():
    text = (
        "# TYPE vllm:num_requests_waiting gauge\nvllm:num_requests_waiting 3\n"
        '# TYPE vllm:lora_requests_info gauge\nvllm:lora_requests_info{running_lora_adapters="5f2c"} 1\n'
        "# TYPE process_open_fds gauge\nprocess_open_fds -1\n"
    )
    with listening(lambda request, body: (200, {}, text.encode())) as url, pass_on_vllm_metrics(url):
        samples = read_now()
    assert [name for name in samples if name.startswith("vllm")] == ["vllm:num_requests_waiting"]
    assert samples["process_open_fds"] > 0 and "vllm:num_requests_waiting" not in read_now()

    with pass_on_vllm_metrics(url):  # it has stopped
        assert "lorimer_episodes_running" in read_now()
