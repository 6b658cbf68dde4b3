"""A cluster that others use too: rights to one namespace, queues, quotas, roles and egress."""

import asyncio
import json
import threading
from dataclasses import replace

import pytest

from lorimer.cluster.gang import run_job
from lorimer.cluster.jobs import Job
from lorimer.cluster.settings import ClusterConfig, PendingTimeouts, Role
from lorimer.config.loading import load_config
from lorimer.core.errors import InputError
from lorimer.harness.names import load_recipes
from lorimer.rollout.black_box import BlackBox
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.rollout.resources import ResourceLimiter
from lorimer.sandbox.pods.sandboxes import PodSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from support.gateway import collect
from support.harnesses import PRIVATE_RECIPE, fenced
from support.installations import add_settings
from support.kube import (
    IDLE_IMAGE,
    ROOT,
    TASK_IMAGE,
    Namespace,
    administrators_token,
    kubeconfig,
    kubectl,
    open_folder,
)
from support.listeners import GIT_TOKEN, Repository
from support.models import scripted_gateway
from support.roles import ROLES, assert_is_dressed, furnish
from support.servers import eventually
from support.tasks import make_task

SLOT = "example.com/slot"


@pytest.fixture
def roles(namespace, tmp_path):
    furnish(namespace, open_folder(namespace.name), {"GIT_TOKEN": GIT_TOKEN, "LICENCE": "fig"})
    (tmp_path / "roles.toml").write_text('model = "m"\n' + ROLES)
    return tmp_path / "roles.toml"


def refusal_of(namespace, *words):
    with pytest.raises(AssertionError) as caught:
        namespace(*words)
    return str(caught.value)


def idle_job(pods):
    container = {"image": IDLE_IMAGE, "args": []}
    return Job(
        "gang",
        "trainer",
        "the trainer",
        "ask for less",
        pods,
        0,
        16,
        container,
        Role(cpus=0.001),
    )


def test_it_installs_with_rights_to_one_namespace_and_its_quota_admits_bare_containers(tmp_path):
    """Both engines add their Workflows to what a namespace's administrator may use."""
    rule = {"apiGroups": ["argoproj.io"], "resources": ["workflows", "workflowtaskresults"], "verbs": ["*"]}
    metadata = {"name": "engine", "labels": {"rbac.authorization.k8s.io/aggregate-to-admin": "true"}}
    role = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": metadata,
        "rules": [rule],
    }
    kubectl("apply", "-f", "-", input=json.dumps(role))
    namespace = Namespace()
    namespace("create", "rolebinding", "person", "--clusterrole=admin", "--user=person")
    assert "cannot list" in refusal_of(namespace, "get", "nodes", "--as=person")
    for overlay in ("argo", "kubeflow"):
        eventually(
            lambda own=overlay: namespace("apply", "--as=person", "-k", ROOT / "manifests/overlays" / own), 20
        )
    namespace("apply", "--as=person", "-f", ROOT / "manifests/egress")
    namespace("apply", "-k", ROOT / "manifests/quota")
    bare = ("run", "bare", f"--image={TASK_IMAGE}", "--dry-run=server")
    eventually(lambda: namespace.get("quota", "lorimer")["status"]["used"] and namespace(*bare), 20)
    namespace("delete", "limitrange", "lorimer")
    eventually(lambda: "must specify" in refusal_of(namespace, *bare), 20)


def test_doctor_finds_that_network_policy_is_not_enforced(lorimer, namespace, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", kubeconfig())
    checks = lorimer("doctor", "--namespace", namespace.name, "--image", TASK_IMAGE, "--json").json()[
        "checks"
    ]
    assert (checks[-1]["status"], checks[-1]["detail"][:30]) == ("failed", "NetworkPolicy is not enforced:")
    eventually(lambda: not namespace.get("pods")["items"], 30)


def test_what_the_namespace_lacks_is_refused_at_submit(
    lorimer, namespace, roles, argo_server, tmp_path, monkeypatch
):
    def refusal(*settings):
        where = ("--target=argo", "--host", argo_server, "--image=r/lorimer:1")
        result = lorimer(
            "submit", roles, *where, "--namespace", namespace.name, *(f"--set={one}" for one in settings)
        )
        assert result.code == (0 if result.out else 2)
        return result.out or result.err

    monkeypatch.setenv("KUBECONFIG", kubeconfig())
    monkeypatch.setenv("ARGO_TOKEN", administrators_token())
    assert "no ConfigMap lorimer-settings" in refusal()
    add_settings(namespace)
    for setting, message in {
        "seed=1": "/workflows/",
        "cluster.secrets=privat": "needs the Secret privat",
        "sandbox.verifier_secrets=GRADER": "needs GRADER, which is no key",
        "cluster.roles.engine.priority_class=day": "no PriorityClass with name day",
        "cluster.roles.rollout.runtime_class=gvisor": 'RuntimeClass "gvisor" not found',
        "cluster.roles.trainer.service_account=cpus": "needs the ServiceAccount cpus",
        "cluster.roles.stage.service_account=gpus": "add gpus to the RoleBinding",
        "cluster.roles.build.pull_secrets=['other']": "needs the Secret other",
        "cluster.roles.trainer.model_cache=other": "needs the PersistentVolumeClaim other",
        "cluster.roles.all.ca_bundle=authorities": "authorities has no key ca.crt",
    }.items():
        assert message in refusal(setting)
    repository = Repository(tmp_path / "repository")
    make_task(repository.folder / "a")
    repository.commit()
    with repository.hosted() as url:
        assert "/workflows/" in refusal(f"tasks={url}#main") and "no branch or tag mian" in refusal(
            f"tasks={url}#mian"
        )
        monkeypatch.setenv("GIT_TOKEN", GIT_TOKEN)  # which the run would not have
        assert "refused access" in refusal(f"tasks={url}#main", "cluster.secrets=[]")


def test_a_private_harness_runs_in_a_pod_of_its_role_within_the_limit_on_pods(
    site, namespace, roles, tmp_path, monkeypatch
):
    monkeypatch.setenv("LICENCE", "fig")
    (tmp_path / "mine.toml").write_text(PRIVATE_RECIPE)
    boxes = {
        "mine.toml": BlackBox("mine.toml", load_recipes([str(tmp_path / "mine.toml")])["mine.toml"], None)
    }
    cluster = load_config(roles).config.cluster
    made = []
    create = site.api.create

    def counted(kind, body, **query):
        pod = create(kind, body, **query)  # first, or two that are made together would not see each other
        if query.get("dry_run"):
            return pod
        listed = site.api.list("pods", {"test": "yes"})["items"]
        made.append((sum(not one["metadata"].get("deletionTimestamp") for one in listed), pod))
        return pod

    monkeypatch.setattr(site.api, "create", counted)
    command = "grep -q plum /notes/rollout/word && test -s $SSL_CERT_FILE && touch done"
    gateway = scripted_gateway(lambda prompt: "Done" if command in prompt else fenced("sh", command))
    runner = EpisodeRunner(
        gateway,
        PodSandboxes(site, {"test": "yes"}, SandboxConfig(), cluster, at_once=2),
        3,
        60,
        boxes,
        resources=ResourceLimiter(True),
    )
    task = load_task(make_task(tmp_path / "task"))
    batch = asyncio.run(
        collect(runner, [[Assignment("a", task, "mine.toml", 0, seed) for seed in range(4)]], 16)
    )
    assert [one.reward for one in batch.episodes] == [1] * 4 and max(alive for alive, _ in made) == 2
    pod = made[0][1]
    assert_is_dressed(pod, "rollout")
    assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false" and '"fig"' not in json.dumps(pod)


@pytest.mark.parametrize(
    ("allowed", "toml", "labels"),
    [
        (["verifier"], "", ["none", "verifier"]),
        (["agent", "verifier"], '[verifier]\nnetwork_mode = "no-network"', ["agent", "none"]),
    ],
)
def test_egress_follows_the_phase_where_both_administrator_and_task_allow_it(
    site, namespace, tmp_path, allowed, toml, labels
):
    for phase in allowed:
        namespace("apply", "-f", ROOT / f"manifests/egress/{phase}.yaml")

    def selected():
        policies = {
            one["metadata"]["name"]: one["spec"]["podSelector"]
            for one in namespace.get("networkpolicies")["items"]
        }
        (own,) = [pod["metadata"]["labels"] for pod in namespace.ours("sandbox")]
        chosen = [
            phase
            for phase in allowed
            if policies[f"lorimer-egress-{phase}"]["matchLabels"].items() <= own.items()
        ]
        return next(iter(chosen), "none")

    async def run_episode():
        kind = PodSandboxes(site, {"test": "yes"}, SandboxConfig(), ClusterConfig())
        task = load_task(make_task(tmp_path, {"task.toml": toml}))
        async with kind.running(), kind.open(task) as sandbox:
            before = selected()
            await sandbox.verify()
            return [before, selected()]

    assert asyncio.run(run_episode()) == labels


def test_a_job_in_a_queue_waits_for_longer_than_one_that_fits_nowhere(site, namespace, monkeypatch):
    """As Kueue does it: the Job is made suspended, and let go later."""
    monkeypatch.setattr("lorimer.cluster.gang._CHECK_SECONDS", 0.3)
    create = site.api.create
    said = []

    def suspended(kind, body, **query):
        return create(
            kind, body | {"spec": body["spec"] | {"suspend": True}} if kind == "jobs" else body, **query
        )

    monkeypatch.setattr(site.api, "create", suspended)
    with (
        pytest.raises(InputError, match=r"is in its queue.*cluster\.queue_hours"),
        run_job(site, idle_job(1), {}, PendingTimeouts(0.5, 0.5, 1.5), said.append),
    ):
        pass
    eventually(lambda: not namespace.ours("trainer", "jobs"), 30)
    threading.Timer(
        4, namespace, ["patch", "job", "gang-0", "--patch", '{"spec": {"suspend": false}}']
    ).start()
    with run_job(site, idle_job(1), {}, PendingTimeouts(1, 1, 60), said.append) as pods:
        assert [state.is_ready for state in pods.states.values()] == [True]
    assert said[-1] == "the trainer is in its queue; it waits for up to 60 s"


def test_pods_that_cannot_all_start_give_their_places_back_and_start_together_later(
    site, namespace, monkeypatch
):
    monkeypatch.setattr("lorimer.cluster.gang._CHECK_SECONDS", 0.3)
    monkeypatch.setattr("lorimer.cluster.jobs.GPU", SLOT)
    kubectl(
        "patch",
        "node",
        "node1",
        "--subresource=status",
        "--patch",
        json.dumps({"status": {"capacity": {SLOT: "2"}}}),
    )
    theirs = {"name": "main", "image": IDLE_IMAGE, "resources": {"limits": {SLOT: "1"}}}
    namespace.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "theirs"}, "spec": {"containers": [theirs]}}
    )
    namespace("wait", "pod/theirs", "--for=condition=Ready")
    job = replace(idle_job(2), gpus=1)
    said = []

    def say(text):
        said.append(text)
        if "give it back" in text:
            eventually(lambda: not namespace.ours("trainer"), 30)
            namespace("delete", "pod", "theirs", "--ignore-not-found")

    with run_job(site, job, {}, PendingTimeouts(3, 120, 120), say) as pods:
        assert [state.is_ready for state in pods.states.values()] == [True, True]
    assert f"Insufficient {SLOT}; it waits for up to 120 s" in said[0] and "give it back" in said[1]
    with (
        pytest.raises(InputError, match=r"ask for less.*pending_seconds"),
        run_job(site, replace(job, name="huge", gpus=3), {}, PendingTimeouts(1, 120, 120), said.append),
    ):
        pass
