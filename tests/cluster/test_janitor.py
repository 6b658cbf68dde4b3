"""What is left of a Workflow that is over. No controller runs here, so the tests change it as one would."""

import json
from dataclasses import replace

import pytest

from lorimer.cluster.janitor import Janitor
from lorimer.cluster.janitor_job import ensure_janitor
from lorimer.cluster.jobs import Job
from lorimer.cluster.settings import PendingTimeouts, Role
from lorimer.cluster.stage_pod import WORKFLOW_LABEL, find_stuck_stage, make_labels
from lorimer.pipeline.startup.series_lock import _is_workflow_running
from support.kube import IDLE_IMAGE
from support.servers import eventually

ENDINGS = {
    "failed": {"status": {"phase": "Failed"}},
    "succeeded": {"status": {"phase": "Succeeded"}},
    # TerminateWorkflow and StopWorkflow, in Argo's workflow/util/util.go
    "argo terminate": {"spec": {"shutdown": "Terminate"}},
    "argo stop": {"spec": {"shutdown": "Stop"}},
    # GetTerminatePatch, in Kubeflow's backend/src/common/util
    "kubeflow terminate": {"spec": {"activeDeadlineSeconds": 0}},
}
RETRY = {"spec": {"shutdown": None, "activeDeadlineSeconds": None}, "status": {"phase": "Running"}}
RUN_LABELS = {"app.kubernetes.io/instance": "one-run"}


class Workflow:
    """A running Workflow, with a stage that has left a queued Job and a pending sandbox and builder."""

    def __init__(self, site, namespace, name, stage_labels=None):
        self.name = name
        self._namespace = namespace
        kind = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow"}
        made = namespace.apply(kind | {"metadata": {"name": name}, "status": {"phase": "Running"}})
        self.uid = made["metadata"]["uid"]
        owner = kind | {"name": name, "uid": self.uid}

        labels = {WORKFLOW_LABEL: name, **(stage_labels or {})}
        pod = self._add_pod(site, "stage", owner, labels)
        self.stage = replace(site, name=pod["name"], uid=pod["uid"], owners=[owner], labels=labels)
        for component in ("sandbox", "builder"):
            self._add_pod(site, component, self.stage.owner_reference, RUN_LABELS)
        self.add_job("engine", suspend=True)
        self.janitor = Janitor(site.api, name, self.uid)

    def add_job(self, component, suspend=False):
        container = {"image": IDLE_IMAGE, "args": []}
        job = Job(f"{self.name}-{component}", component, "", "", 1, 0, 16, container, Role(cpus=0.001))
        manifest = job.build_manifest(self.stage, make_labels(component) | RUN_LABELS)
        manifest["spec"]["suspend"] = suspend
        self.stage.api.create("jobs", manifest)

    def patch(self, change):
        self._namespace("patch", "workflow", self.name, "--type=merge", "--patch", json.dumps(change))

    def set_stage_phase(self, phase):
        change = json.dumps({"status": {"phase": phase}})
        self._namespace("patch", "pod", self.stage.name, "--subresource=status", "--patch", change)

    def list_left(self):
        names = self._namespace("get", "jobs,pods", "-o", "name").split()
        return {name.replace(f"{self.name}-", "") for name in names if f"/{self.name}-" in name}

    def _add_pod(self, site, component, owner, labels):
        metadata = {
            "name": f"{self.name}-{component}",
            "labels": make_labels(component) | labels,
            "ownerReferences": [owner],
        }
        spec = {"schedulerName": "none", "containers": [{"name": "main", "image": IDLE_IMAGE}]}
        return site.api.create("pods", {"metadata": metadata, "spec": spec})["metadata"]


EVERYTHING = {"job.batch/engine", "pod/stage", "pod/sandbox", "pod/builder"}


def test_however_a_workflow_ends_only_its_stage_pods_stay_and_its_series_is_free(
    site, namespace, monkeypatch
):
    monkeypatch.setattr("lorimer.cluster.api._PAGE_SIZE", 2)
    resumed = Workflow(site, namespace, "resumed")
    for number, ending in enumerate(ENDINGS.values()):
        workflow = Workflow(site, namespace, f"ended{number}")
        assert not workflow.janitor.clean_up_if_over() and workflow.list_left() == EVERYTHING
        assert _is_workflow_running(site, workflow.name, workflow.uid)
        workflow.patch(ending)
        assert workflow.janitor.clean_up_if_over() and workflow.list_left() == {"pod/stage"}
        assert not _is_workflow_running(site, workflow.name, workflow.uid)
    assert resumed.list_left() == EVERYTHING


def test_a_running_stage_has_time_to_stop_and_what_it_starts_later_goes_too(site, namespace, monkeypatch):
    workflow = Workflow(site, namespace, "run")
    workflow.set_stage_phase("Running")
    workflow.patch(ENDINGS["kubeflow terminate"])
    assert not workflow.janitor.clean_up_if_over() and workflow.list_left() == EVERYTHING

    monkeypatch.setattr("lorimer.cluster.janitor._GRACE_SECONDS", 0)
    assert not workflow.janitor.clean_up_if_over() and workflow.list_left() == {"pod/stage"}
    workflow.add_job("stage", suspend=True)  # as a Job of workers is labelled
    workflow.set_stage_phase("Failed")
    assert workflow.janitor.clean_up_if_over() and workflow.list_left() == {"pod/stage"}


def test_a_stage_in_an_exit_handler_keeps_its_servers(site, namespace, monkeypatch):
    monkeypatch.setattr("lorimer.cluster.janitor._GRACE_SECONDS", 0)
    workflow = Workflow(site, namespace, "run", {"workflows.argoproj.io/on-exit": "true"})
    workflow.set_stage_phase("Running")
    workflow.patch(ENDINGS["argo stop"])
    assert not workflow.janitor.clean_up_if_over() and workflow.list_left() == EVERYTHING


def test_a_workflow_that_is_retried_during_the_clean_up_loses_nothing(site, namespace, monkeypatch):
    workflow = Workflow(site, namespace, "run")
    workflow.patch(ENDINGS["failed"])
    iterate = site.api.iterate

    def retry_and_iterate(*query):
        workflow.patch(RETRY)
        return iterate(*query)

    monkeypatch.setattr(site.api, "iterate", retry_and_iterate)
    assert not workflow.janitor.clean_up_if_over() and workflow.list_left() == EVERYTHING


def test_a_workflow_has_one_janitor_which_is_placed_like_a_stage_but_is_none(site, namespace):
    workflow = Workflow(site, namespace, "run")
    in_a_zone = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "Exists"}]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": in_a_zone}}
    patch = {"affinity": affinity, "containers": [{"name": "main", "workingDir": "/data"}]}
    volumes = [{"path": "/data", "claim": "data"}]
    role = Role(node_selector={"pool": "absent"}, cpus=8, volumes=volumes, patch=patch)
    ensure_janitor(site, role, pytest.fail)  # no Workflow owns this pod
    assert not namespace.ours("janitor", "jobs")

    for _ in range(2):
        ensure_janitor(workflow.stage, role, pytest.fail)
    (pod,) = eventually(lambda: [pod for pod in namespace.ours("janitor") if pod["status"].get("conditions")])
    assert pod["spec"]["nodeSelector"] == {"pool": "absent"} and pod["spec"]["affinity"] == affinity
    assert "workingDir" not in pod["spec"]["containers"][0]
    assert pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "10m"
    assert not any("persistentVolumeClaim" in volume for volume in pod["spec"]["volumes"])
    assert find_stuck_stage(workflow.stage, PendingTimeouts(1, 1, 1)) is None


def test_an_account_that_cannot_see_its_workflow_is_warned(site, namespace):
    workflow = Workflow(site, namespace, "run")
    role = namespace.get("role", "lorimer")
    role["rules"] = [rule for rule in role["rules"] if rule["resources"] != ["workflows"]]
    namespace.apply(role)
    eventually(lambda: not site.api.is_allowed("get", "workflows", "argoproj.io"))
    warnings = []
    ensure_janitor(workflow.stage, Role(), warnings.append)
    assert "apply the overlay" in warnings[0] and not namespace.ours("janitor", "jobs")


@pytest.mark.long
def test_the_janitors_pod_cleans_up_and_goes_and_comes_back_for_a_retry(site, namespace):
    workflow = Workflow(replace(site, account="lorimer"), namespace, "run")

    def list_janitors():
        return namespace.ours("janitor") + namespace.ours("janitor", "jobs")

    for ending in ("argo terminate", "failed"):
        workflow.patch(RETRY)
        workflow.add_job("engine", suspend=True)
        workflow.add_job("trainer")
        ensure_janitor(workflow.stage, Role(), pytest.fail)
        for component in ("janitor", "trainer"):
            eventually(lambda name=component: namespace.ours(name)[0]["status"]["phase"] == "Running")
        workflow.patch(ENDINGS[ending])
        eventually(lambda: workflow.list_left() == {"pod/stage"} and not list_janitors())

    workflow.patch(RETRY)
    workflow.add_job("engine", suspend=True)
    ensure_janitor(workflow.stage, Role(), pytest.fail)
    namespace("delete", "workflow", workflow.name)
    eventually(lambda: not workflow.list_left() and not list_janitors())
