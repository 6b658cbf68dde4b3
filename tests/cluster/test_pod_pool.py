"""Our load on the real API server. No scheduler takes these pods, so none starts."""

import asyncio
import json
import tracemalloc
from collections import Counter

import pytest
from kubernetes.client import ApiException

from lorimer.cluster.api import NotFoundError
from lorimer.cluster.pool import PodPool
from lorimer.cluster.settings import ClusterConfig, PendingTimeouts
from lorimer.sandbox.pods.manifest import build_pod_manifest
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.docker.image import Image
from lorimer.tasks.harbor.reader import load_task
from support.kube import TASK_IMAGE
from support.servers import eventually
from support.tasks import make_task


@pytest.fixture
def manifest(site, tmp_path):
    task = load_task(make_task(tmp_path / "task"))

    def make():
        made = build_pod_manifest(
            site, Image(TASK_IMAGE), [], ["true"], task, None, SandboxConfig(), ClusterConfig()
        )
        made["spec"]["schedulerName"] = "none"
        return made

    return make


@pytest.fixture
def requests(site, monkeypatch):
    """Counts by method. `faults` are raised in place of the next creations."""
    sent = Counter()
    send = site.api._client.request
    sent.faults = []

    def counted(method, *arguments, **options):
        sent[method] += 1
        if method == "POST" and sent.faults:
            raise sent.faults.pop()
        return send(method, *arguments, **options)

    monkeypatch.setattr(site.api._client, "request", counted)
    return sent


async def hold(site, manifest, count, while_held):
    pool = PodPool(site.api, {"test": "yes"}, PendingTimeouts(600, 600, 600), {"test": "yes"})
    release = asyncio.Event()
    made = []

    async def one():
        async with pool.pod(manifest()) as pod:
            made.append(pod)
            await release.wait()

    async with pool.running(), asyncio.TaskGroup() as group:
        for _ in range(count):
            group.create_task(one())
        result = await asyncio.to_thread(while_held, made)
        release.set()
    return result


@pytest.mark.long
def test_requests_and_memory_grow_no_faster_than_2000_pods(site, namespace, manifest, requests):
    figures = {}
    for count in (200, 2000):

        def measure(made, count=count):
            eventually(lambda: len(made) == count, 600)
            peak = tracemalloc.get_traced_memory()[1]
            assert namespace("get", "pods", "-l", "test=yes", "-o", "name").count("\n") == count
            return peak

        requests.clear()
        tracemalloc.start()
        figures[count] = {
            "bytes": asyncio.run(hold(site, manifest, count, measure)),
            "requests": requests.total(),
        }
        tracemalloc.stop()
        assert requests.total() <= 2 * count + 8 and not namespace.ours("sandbox")
    print(json.dumps(figures))
    assert figures[2000]["bytes"] <= 10 * figures[200]["bytes"]


@pytest.mark.long
def test_at_a_full_quota_the_queue_adds_no_requests(site, namespace, manifest, requests):
    namespace("create", "quota", "few", "--hard=pods=6")
    eventually(lambda: namespace.get("quota", "few")["status"]["used"])

    def count_then_make_room(made):
        eventually(lambda: len(made) == 5 and requests["POST"] >= 12)
        asked = requests["POST"]
        namespace("delete", "quota", "few")
        eventually(lambda: len(made) == 100)
        return asked

    assert asyncio.run(hold(site, manifest, 100, count_then_make_room)) < 30


def test_a_429_is_tried_again_after_the_pause_that_it_names(site, manifest, requests, monkeypatch):
    pauses = []
    busy = ApiException(429, "Too Many Requests")
    busy.headers = {"Retry-After": "7"}
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": pauses.append}))
    requests.faults += [busy, busy]
    asyncio.run(hold(site, manifest, 1, lambda made: eventually(lambda: made)))
    assert requests["POST"] == 3 and len(pauses) == 2 and min(pauses) >= 7


def test_a_pod_that_goes_while_the_watch_is_down_is_missed_by_no_one(site, namespace, manifest, monkeypatch):
    watches = []
    watch = site.api.watch

    def expiring(labels, version):
        watches.append(watch(labels, version))
        if len(watches) == 2:
            namespace("delete", "pods", "-l", "test=yes")
            raise NotFoundError("too old resource version")
        return watches[-1]

    def break_the_watch(made):
        eventually(lambda: made)
        watches[0].interrupt()
        return eventually(lambda: made[0].state.disruption, 30)

    monkeypatch.setattr(site.api, "watch", expiring)
    assert asyncio.run(hold(site, manifest, 1, break_the_watch)) == "it was deleted"


def test_the_end_of_a_pods_log_can_be_read(site, namespace):
    namespace("run", "talker", f"--image={TASK_IMAGE}", "--restart=Never", "--", "seq", "5")
    eventually(lambda: site.api.get("pods", "talker")["status"]["phase"] == "Succeeded", 60)
    assert site.api.read_log("talker", 2) == "4\n5\n"
