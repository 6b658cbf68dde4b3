"""Builds on the cluster, with Buildah in a pod and Debian's docker-registry."""

import asyncio
import json
import urllib.request

import pytest

from lorimer.cluster.settings import ClusterConfig
from lorimer.sandbox.pods.builder import PodBuilder
from lorimer.sandbox.pods.sandboxes import PodSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.store.locations import open_store
from lorimer.synthesis.gate.check import check_tasks
from support.containers import REGISTRY, push_to_registry, registry_in
from support.harbor_contract import EVIDENCE_TASK
from support.kube import ROOT
from support.tasks import PASS_IF, SERVED_TASK, make_task

pytestmark = pytest.mark.long

BUILT = "FROM theirs/base\nRUN date +%N > /built\nWORKDIR /app\nCOPY note.txt .\n"


@pytest.fixture(scope="module", autouse=True)
def registry(tmp_path_factory):
    with registry_in(tmp_path_factory.mktemp("registry")):
        push_to_registry("docker.io/library/debian:bookworm", "base:1")
        yield


def check(site, folders, store=None, team="team"):
    cluster = ClusterConfig(
        sandbox_cpus=0.01, registry=f"http://{REGISTRY}/{team}", builder_image="localhost/builder:local"
    )
    limits = SandboxConfig(memory_mb=256, mirrors=[f"*={REGISTRY}/base:1"])
    return asyncio.run(
        check_tasks(folders, PodSandboxes(site, {"test": "yes"}, limits, cluster, store), concurrency=3)
    )


def pushed():
    tags = json.load(urllib.request.urlopen(f"http://{REGISTRY}/v2/team/lorimer-task/tags/list"))["tags"]
    asked = {"Accept": "application/vnd.oci.image.manifest.v1+json"}
    places = [f"http://{REGISTRY}/v2/team/lorimer-task/manifests/{tag}" for tag in tags]
    return [urllib.request.urlopen(urllib.request.Request(place, headers=asked)).read() for place in places]


def test_an_image_is_built_once_for_tasks_that_differ_in_fixtures(site, tmp_path, monkeypatch):
    folders = {}
    store = open_store(str(tmp_path / "run"))
    for word in ("plum", "pear"):
        test = PASS_IF.format(f"grep -q {word} note.txt && [ -f done ] && [ -f /built ]")
        files = {"environment/Dockerfile": BUILT, "environment/note.txt": word, "tests/test.sh": test}
        folders[word] = make_task(tmp_path / word, files)
    broken = make_task(
        tmp_path / "broken", {"environment/Dockerfile": "FROM a\nRUN echo no such package; false"}
    )
    *good, bad = check(site, folders | {"broken": broken}, store)
    assert [one.problems for one in good] == [[], []] and "no such package" in bad.problems[0]
    (image,) = pushed()
    assert check(site, {"plum": folders["plum"]})[0].ok and pushed() == [image]  # as another run would
    monkeypatch.setattr(PodBuilder, "_build_manifest", None)
    assert check(site, {"plum": folders["plum"]}, store)[0].ok  # a later stage starts no builder


def test_a_built_sidecar_an_entrypoint_and_users_work_in_pods(site, tmp_path):
    (result,) = check(site, {"served": make_task(tmp_path, SERVED_TASK)}, team="other")
    assert result.problems == []


def test_evidence_from_a_sidecar_needs_the_right_to_exec(site, namespace, tmp_path):
    folders = {"evidence": make_task(tmp_path / "task", EVIDENCE_TASK)}
    assert "manifests/sidecar-exec" in check(site, folders, team="third")[0].problems[0]
    namespace("apply", "-f", ROOT / "manifests/sidecar-exec/rbac.yaml")
    assert check(site, folders, team="third")[0].problems == []
