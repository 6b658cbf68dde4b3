"""The Kubernetes client against a scripted server. tests/cluster runs it against a real one."""

import json
from contextlib import contextmanager

import pytest
from kubernetes.client import Configuration

from lorimer.cluster.api import ForbiddenError, KubernetesApi, NotFoundError, QuotaExceededError
from lorimer.core.errors import InfrastructureError, InputError
from support.listeners import listening


@contextmanager
def scripted_api(*replies):
    """Yield a client, and the requests that it has sent. Each reply is a status, headers and JSON lines."""
    requests = []

    def answer(request, body):
        status, headers, *lines = replies[len(requests)]
        requests.append(f"{request.command} {request.path}")
        return status, headers, "".join(f"{json.dumps(line)}\n" for line in lines).encode()

    with listening(answer) as url:
        yield KubernetesApi(Configuration(host=url), "team", max_attempts=3), requests


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": seconds.append}))
    return seconds


def test_a_read_is_one_request_with_no_discovery():
    with scripted_api((200, {}, {"items": []})) as (api, requests):
        assert api.list("jobs", {"run": "a"}) == {"items": []}
    assert requests == ["GET /apis/batch/v1/namespaces/team/jobs?labelSelector=run%3Da"]


def test_an_older_api_version_is_tried_when_the_newest_is_missing():
    with scripted_api((404, {}, {}), (200, {}, {"kind": "LocalQueue"})) as (api, requests):
        assert api.get("localqueues", "night") == {"kind": "LocalQueue"}
    assert [request.split("/")[3] for request in requests] == ["v1beta2", "v1beta1"]


def test_a_retried_creation_respects_retry_after_and_accepts_that_the_object_exists(waits):
    replies = [(429, {"Retry-After": "7"}, {}), (409, {}, {"reason": "AlreadyExists"})]
    with scripted_api(*replies) as (api, requests):
        assert api.create("pods", {"metadata": {"name": "a"}}) == {}
    assert requests == ["POST /api/v1/namespaces/team/pods"] * 2
    assert len(waits) == 1 and 7 <= waits[0] <= 10.5


def test_a_server_that_keeps_failing_is_quoted(waits):
    with (
        scripted_api(*[(503, {}, {"message": "etcd is down"})] * 3) as (api, requests),
        pytest.raises(InfrastructureError, match="API server answered 503: etcd is down"),
    ):
        api.get("pods", "a")
    assert len(requests) == 3


@pytest.mark.parametrize(
    ("message", "error", "advice"),
    [
        ('User "a" cannot create resource "pods"', ForbiddenError, "apply the overlay"),
        ("exceeded quota: few", QuotaExceededError, "exceeded quota"),
        ("violates PodSecurity", InputError, "baseline profile"),
    ],
)
def test_a_refusal_names_its_cause_and_is_not_retried(message, error, advice):
    with scripted_api((403, {}, {"message": message})) as (api, requests), pytest.raises(error, match=advice):
        api.create("pods", {"metadata": {"name": "a"}})
    assert len(requests) == 1


def test_a_watch_error_without_a_reason_also_asks_for_a_new_list():
    bare_error = {"type": "ERROR", "object": {"code": 500}}
    with scripted_api((200, {}, bare_error)) as (api, _), pytest.raises(NotFoundError):
        list(api.watch({"run": "a"}, "7"))


def test_a_watch_yields_its_events_and_reports_an_expired_version():
    added = {"type": "ADDED", "object": {"metadata": {"name": "a", "resourceVersion": "8"}}}
    gone = {"type": "ERROR", "object": {"code": 410, "reason": "Expired", "message": "too old"}}
    with scripted_api((200, {}, added), (200, {}, gone)) as (api, requests):
        assert [event["object"] for event in api.watch({"run": "a"}, "7")] == [added["object"]]
        with pytest.raises(NotFoundError, match="too old"):
            list(api.watch({"run": "a"}, "8"))
    assert len(requests) == 2
    assert "resourceVersion=7" in requests[0] and "allowWatchBookmarks=true" in requests[0]
