"""The `evaluate` pipeline with worker pods, compared with the same pipeline without them."""

import re
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from lorimer.cluster.settings import ClusterConfig
from lorimer.cluster.workers import run_workers
from lorimer.pipeline.context.platforms import WORKER_MODULE
from lorimer.pipeline.workers import messages
from lorimer.runs.run import Run
from lorimer.store.documents import load_if_exists
from lorimer.store.locations import open_store
from support.engines import Argo
from support.kube import KEYS, STAGE_IMAGE, STORE, PodLauncher
from support.servers import eventually
from support.tasks import make_task

pytestmark = pytest.mark.long

CONFIG = """
model = "{inputs}/model"
tasks = "{inputs}/tasks"
harness = {{ train = ["S0T0O0C0W0"], held_out = [] }}
episode = {{ max_turns = 1, reply_tokens = 16, concurrency = 1 }}
evaluation.episodes = 60
sandbox.memory_mb = 256
engine.memory_mb = 1024

[cluster]
sandbox_cpus = 0.01
secrets = ["team-keys"]
roles.stage = {{ cpus = 0.01, memory = "256Mi", labels = {{ team = "agents" }} }}
"""


def literals(values):
    return [f"--from-literal={name}={value}" for name, value in values.items()]


@pytest.fixture
def evaluate(lorimer, trial, namespace, tiny_model, tmp_path):
    """Runs the pipeline at a location with that many workers, and returns the log of its prepare stage."""
    settings = {"AWS_ENDPOINT_URL": "http://lorimer-minio.lorimer:9000", "LORIMER_STORE": STORE}
    namespace("create", "configmap", "lorimer-settings", *literals(settings))
    namespace("create", "secret", "generic", "lorimer-credentials", *literals(KEYS))
    namespace("create", "secret", "generic", "team-keys", *literals({"TEAM_KEY": "team-key-0123"}))

    inputs = open_store(f"{STORE}/inputs-{uuid.uuid4().hex[:8]}")
    with inputs.new_folder("model") as folder:
        shutil.copytree(tiny_model, folder, dirs_exist_ok=True)
    with inputs.new_folder("tasks") as folder:
        for number in range(20):
            make_task(folder / f"task-{number}", {"instruction.md": f"Create the file done, {number}.\n"})
        make_task(folder / "unsolved", {"solution/solve.sh": "#!/bin/bash\ntrue\n"})
    (tmp_path / "config.toml").write_text(CONFIG.format(inputs=inputs.locate()))

    command = ["compile", "--target", "argo", "--goal", "evaluate", "--image", STAGE_IMAGE]
    result = lorimer(*command, "--config", tmp_path / "config.toml", "--out", tmp_path / "pipeline.yaml")
    assert result.code == 0, result.err

    def run(location, workers):
        launcher = PodLauncher(namespace)
        pipeline = Argo((tmp_path / "pipeline.yaml").read_text(), launcher)
        pipeline.run(run=location, workers=workers)
        launcher.end(pipeline.phase)
        return launcher.logs["prepare"]

    return run


def find_worker_with_an_episode(store):
    lease = load_if_exists(store, messages.LEASE_KEY, messages.Lease)
    if not lease or lease.work.kind != "episodes":
        return None
    for name in store.names(messages.outbox_key(lease.job)):
        inbox = load_if_exists(store, messages.inbox_key(lease.job, name), messages.Inbox)
        if inbox and inbox.requests:
            return name
    return None


def read_results(location):
    run = Run(open_store(location))
    batch = run.load_batch("prepare/base-scores/episodes.json")
    assert len(batch.episodes) == 60 and not batch.lost
    replies = [[call.completion_token_ids for call in episode.calls] for episode in batch.episodes]
    return run.load_split(), [(episode.task, episode.reward) for episode in batch.episodes], replies


def test_workers_share_the_gate_and_the_evaluation_and_one_may_be_deleted(evaluate, namespace):
    shared = f"{STORE}/shared-{uuid.uuid4().hex[:8]}"
    store = open_store(shared)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(evaluate, shared, workers=3)
        name = eventually(lambda: running.done() or find_worker_with_an_episode(store), 900)
        assert not running.done(), running.result()
        worker = namespace.get("pod", name)
        (job,) = namespace.ours("stage", "jobs")
        namespace("delete", "pod", name)
        log = running.result()

    assert Run(store).labels.items() <= job["metadata"]["labels"].items()
    assert worker["metadata"]["labels"]["team"] == "agents"
    mounts = {mount["mountPath"] for mount in worker["spec"]["containers"][0]["volumeMounts"]}
    assert "/etc/lorimer/secrets/team-keys" in mounts

    assert re.search(r"workers? joined, and ran [1-9]\d* of 21 checks", log)
    assert re.search(r"workers? joined, and ran [1-9]\d* of 60 episodes", log)
    assert f"the stage goes on without {name}" in log and "will try again" not in log
    eventually(lambda: not namespace.ours("stage", "jobs") + namespace.ours("sandbox"), 60)
    eventually(
        lambda: not [pod for pod in namespace.ours("stage") if "job-name" in pod["metadata"]["labels"]]
    )

    alone = f"{STORE}/alone-{uuid.uuid4().hex[:8]}"
    assert "joined" not in evaluate(alone, workers=1)
    assert read_results(shared) == read_results(alone)


def test_a_stage_is_told_of_workers_that_no_node_can_hold(site, namespace):
    warnings = []
    cluster = ClusterConfig(workers=3, roles={"stage": {"memory": "900Ti"}})
    with run_workers(site, "workers", WORKER_MODULE, [], {"test": "yes"}, cluster, warnings.append):
        eventually(lambda: warnings and len(namespace.ours("stage")) == 2)
        (container,) = namespace.ours("stage")[0]["spec"]["containers"]
    assert container["resources"]["requests"] == {"cpu": "1", "memory": "900Ti"}
    assert "has no node yet" in warnings[0] and "Insufficient memory" in warnings[0]
    eventually(lambda: not namespace.ours("stage", "jobs") + namespace.ours("stage"))
