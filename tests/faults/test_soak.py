"""Whole runs under seeded faults: a few here, and a hundred by `make soak`.

The seed fixes their kinds, their order and the number of uploads between them, but not what each then meets.
"""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
from mlflow import MlflowClient

from lorimer.components.form import fill_form
from lorimer.config.loading import load_config
from lorimer.runs.names import STAGES
from lorimer.runs.run import Run
from lorimer.store.locations import open_store
from support.engines import Argo
from support.faults import World
from support.invariants import Witness, assert_each_batch_counts_once

pytestmark = pytest.mark.long

FAULTS = int(os.environ.get("LORIMER_FAULTS", 0))
SEED = int(os.environ.get("LORIMER_FAULT_SEED", 0))
PIPELINE = Path(__file__).parents[2] / "pipelines/compiled/train.argo.yaml"
QUICK = ("rounds=1", "warm_start.demonstrations=0", "curriculum.select=1")


@pytest.mark.slow
def test_every_run_completes_and_loses_nothing(
    lorimer, finished, tiny_config, tiny_model, tmp_path, monkeypatch
):
    done = Counter()
    with World(tmp_path, tiny_model, SEED) as world, ThreadPoolExecutor(1) as pool:
        uri = world.variables["MLFLOW_TRACKING_URI"]
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        for number in count():
            settings = [f"engine.url={world.engine_url}", f"seed={SEED}", f"cluster.workers={1 + number % 2}"]
            settings += [] if FAULTS else [*QUICK, f"model={finished[0]}/prepare/warm-start/model"]
            form = fill_form(load_config(tiny_config, settings).config, "train")
            location = world.store.use(monkeypatch)
            witness = Witness(open_store(location))
            world.doomed = set(STAGES) - set(world.killed) if FAULTS else {"train"}
            pipeline = pool.submit(
                Argo(PIPELINE.read_text(), world.launch).run, **form | {"run": location, "image": "unused"}
            )
            for kind in kinds(world):
                due = world.proxy.uploads + world.rng.randrange(1, 30)
                while world.proxy.uploads < due and not pipeline.done():
                    time.sleep(0.01)
                if pipeline.done():
                    break
                witness.look()
                print(f"FAULT {kind}, during {', '.join(world.running.values())}", flush=True)
                done[kind] += getattr(world, kind)()
            pipeline.result()

            run = Run(open_store(location))
            witness.assert_nothing_was_lost(run)
            assert_each_batch_counts_once(run)
            assert lorimer("sync", location).code == 0
            (version,) = [
                one
                for one in MlflowClient(uri, uri).search_model_versions()
                if one.tags["lorimer.location"] == location
            ]
            history = MlflowClient(uri, uri).get_metric_history(version.run_id, "train/reward")
            assert sorted(one.step for one in history) == list(range(1, 3 * run.graph.rounds + 1))
            done["kill"] = world.killed.total()
            print(
                f"RUN {number + 1} is whole, after {done.total()} faults: "
                f"{dict(done)}; killed: {dict(world.killed)}",
                flush=True,
            )
            if not FAULTS or (done.total() >= FAULTS and set(world.killed) == set(STAGES)):
                break
    assert done.total() >= (FAULTS or 4)


def kinds(world):
    """Each kind in turn, in a new order every time round. The quick version goes round once."""
    while True:
        own = [*world.kinds, "kill"]
        yield from world.rng.sample(own, len(own))
        if not FAULTS:
            return
