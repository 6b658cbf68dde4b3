"""A whole run on the cluster, while its pods are deleted at random."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from lorimer.components.form import fill_form
from lorimer.config.loading import load_config
from lorimer.deploy.uploads import upload_inputs
from lorimer.runs.run import Run
from lorimer.store.locations import open_store
from support.engines import Argo
from support.invariants import Witness, assert_each_batch_counts_once
from support.kube import ROOT, STAGE_IMAGE, STORE, PodLauncher
from support.servers import eventually

pytestmark = pytest.mark.long
SETTINGS = (
    *(
        "rounds=1",
        "warm_start.demonstrations=0",
        "curriculum.select=0",
        "curriculum.probes=1",
        "train.steps=4",
    ),
    *("cluster.sandbox_cpus=0.01", "sandbox.memory_mb=256", "engine.memory_mb=1024", "episode.concurrency=4"),
)
WANTED = {"sandbox": 8, "engine": 2, "trainer": 2, "stage": 3}


def test_a_run_survives_and_loses_nothing(trial, finished, tiny_config):
    config = load_config(tiny_config, [*SETTINGS, f"model={finished[0]}/prepare/warm-start/model"]).config
    form = fill_form(upload_inputs(config, STORE, print), "train") | {"image": STAGE_IMAGE}
    launcher = PodLauncher(trial)
    rng = random.Random(0)
    done = Counter()
    store = open_store(f"{STORE}/{launcher.run_name}")
    witness = Witness(store)
    with ThreadPoolExecutor(1) as pool:
        pipeline = pool.submit(
            Argo((ROOT / "pipelines/compiled/train.argo.yaml").read_text(), launcher).run, **form
        )
        while not pipeline.done():
            time.sleep(rng.uniform(1, 6))
            # Those that hold the most are deleted once there is something to lose.
            is_training = store.exists("round-1/train/update-0001.json")
            kinds = [
                kind
                for kind, most in WANTED.items()
                if done[kind] < most and (is_training or kind == "sandbox")
            ]
            pods = [
                (kind, pod["metadata"])
                for kind in kinds
                for pod in trial.ours(kind)
                if pod["status"]["phase"] == "Running"
            ]
            pods = [one for one in pods if "deletionTimestamp" not in one[1]]
            if pods:
                witness.look()
                kind, pod = rng.choice(pods)
                trial("delete", "pod", pod["name"], "--grace-period=1", "--wait=false", "--ignore-not-found")
                done[kind] += 1
        pipeline.result()
    print(f"DELETED {dict(done)}")
    assert done.keys() == WANTED.keys()
    run = Run(store)
    witness.assert_nothing_was_lost(run)
    assert_each_batch_counts_once(run)
    eventually(
        lambda: (
            not [pod for kind in WANTED for pod in trial.ours(kind) if pod["status"]["phase"] == "Running"]
        ),
        120,
    )
