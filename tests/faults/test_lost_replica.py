"""One of two replicas is lost, and the other goes on."""

import asyncio
import os
import runpy
import signal
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from unittest.mock import Mock

import psutil
import pytest
from aiohttp import web

from lorimer.core.errors import InfrastructureError, WeightsChangedError
from lorimer.core.http import json_response
from lorimer.inference import remote, remote_replica
from lorimer.inference.engine import Sampling
from lorimer.inference.server.app import ModelServer
from lorimer.inference.server.logs import MAX_LOG_BYTES, ServerLogs
from lorimer.inference.surviving_replicas import SurvivingReplicas
from lorimer.inference.weight_check.client import accept_weights, announce_check
from lorimer.inference.weight_sync import WeightsRef, WeightSyncClient
from lorimer.pipeline.context import replica_keeper
from lorimer.pipeline.loop.rollout_loop import RolloutLoop
from lorimer.rollout.admission.load import EpisodeState
from lorimer.rollout.admission.scheduler import Admission, LengthHistory
from lorimer.runs.run import Run
from lorimer.store.folder import FolderStore
from support.gateway import serving
from support.servers import eventually

KEY = "engine-key"


@dataclass
class NamingBackend:
    """Its reply is its own number, so a test can tell which replica answered."""

    number: int
    longest_context: int = 100
    takes_images: bool = False
    cache_size: None = None
    is_broken: bool = False
    awake: threading.Event = field(default_factory=threading.Event)

    async def complete(self, body):
        return json_response(
            {"choices": [{"token_ids": [self.number], "logprobs": {"token_logprobs": [-1]}}]}
        )

    async def load(self, model, adapter):
        pass

    def serve(self, inbox):
        @web.middleware
        async def fail_or_hang(request, handler):
            while not self.awake.is_set():
                await asyncio.sleep(0.01)
            return web.Response(status=503) if self.is_broken else await handler(request)

        self.awake.set()
        application = ModelServer(self, list, "model", KEY, inbox).application()
        application.middlewares.append(fail_or_hang)
        return serving(application)


def weights(version, mark=None):
    return WeightsRef(model="model", keeps_model=True, version=version, mark=mark)


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """Two servers with the mark "ours" and weight version 0, and their backends."""
    monkeypatch.setattr(remote_replica, "_RETRY_DELAYS_SECONDS", (0, 0, 0))
    monkeypatch.setattr(remote, "_WATCH_SECONDS", 0.02)
    backends = [NamingBackend(0), NamingBackend(1)]
    with ExitStack() as stack:
        urls = [stack.enter_context(backend.serve(tmp_path / "inbox")) for backend in backends]
        client = WeightSyncClient(",".join(urls), KEY)
        client.load(weights(0, "ours"))
        yield client, backends


def with_engine(client, work):
    async def run():
        async with (
            asyncio.timeout(60),
            remote.connect_engine(client.url, KEY, "m", frozenset(), "ours") as engine,
        ):
            await work(engine)

    asyncio.run(run())


async def ask_both(engine):
    """Return the replicas that answer the calls of two episodes, each with its weight version."""
    replies = [await engine.generate([5], Sampling(1, 1.0, 0, episode)) for episode in range(2)]
    return {(reply.tokens[0], reply.versions[0]) for reply in replies}


def test_a_replica_that_misses_an_update_is_not_used_until_it_has_the_next(pair):
    client, backends = pair
    warnings = []

    async def work(engine):
        assert await ask_both(engine) == {(0, 0), (1, 0)}
        backends[1].is_broken = True
        SurvivingReplicas(client.url, KEY, warnings.append).load(weights(1))
        backends[1].is_broken = False
        engine.min_version = 1
        for _ in range(2):  # The second time, it has had every chance to rejoin.
            assert await ask_both(engine) == {(0, 1)}
            await asyncio.sleep(0.2)
        assert len(engine.replicas) == 1

        SurvivingReplicas(client.url, KEY, warnings.append).load(weights(2))
        while len(engine.replicas) < 2:
            await asyncio.sleep(0.01)
        assert await ask_both(engine) == {(0, 2), (1, 2)}

    with_engine(client, work)
    (warning,) = warnings
    assert client.replicas[1] in warning and "go on without it" in warning


@pytest.mark.parametrize("min_version", [0, 1])
def test_calls_leave_a_replica_whose_update_was_never_checked(pair, min_version):
    """Under overlap, no step needs a round's last update, so `min_version` never reaches it."""
    client, _ = pair

    async def work(engine):
        announce_check(client, 1)
        client.load(weights(1))
        accept_weights(WeightSyncClient(client.replicas[0], KEY))
        engine.min_version = min_version
        assert await ask_both(engine) == {(0, 1)}

    with_engine(client, work)


def test_only_the_last_replica_with_wrong_weights_is_an_error(pair):
    client, _ = pair

    async def work(engine):
        WeightSyncClient(client.replicas[0], KEY).load(weights(0, "theirs"))
        assert await ask_both(engine) == {(1, 0)}
        WeightSyncClient(client.replicas[1], KEY).load(weights(0, "theirs"))
        await ask_both(engine)

    with pytest.raises(WeightsChangedError, match=client.replicas[1]):
        with_engine(client, work)


def test_a_call_in_flight_leaves_a_replica_that_has_gone_silent(pair, monkeypatch):
    client, backends = pair

    async def work(engine):
        monkeypatch.setattr(remote, "_CARD_TIMEOUT_SECONDS", 2)
        backends[0].awake.clear()
        assert await ask_both(engine) == {(1, 0)}

    with_engine(client, work)


def test_losing_all_replicas_is_an_error_for_sampling_and_for_the_weight_sync(pair):
    client, backends = pair

    async def work(engine):
        backends[0].is_broken = True
        assert await ask_both(engine) == {(1, 0)}
        engine.raise_if_lost()
        backends[1].is_broken = True
        with pytest.raises(InfrastructureError, match="503"):
            await ask_both(engine)
        with pytest.raises(InfrastructureError, match="503"):
            engine.raise_if_lost()

    with_engine(client, work)
    with pytest.raises(InfrastructureError, match="503"):
        SurvivingReplicas(client.url, KEY, print).load(weights(1))


@pytest.mark.parametrize("is_admitted", [False, True])
def test_a_call_that_every_replica_fails_does_not_go_round_them_for_ever(pair, monkeypatch, is_admitted):
    client, _ = pair

    async def fail(backend, body):
        return web.Response(status=500, text="the kernel failed")

    async def work(engine):
        async def post_once_both_are_in_use(replica, route, request):
            while len(engine.replicas) < 2:
                await asyncio.sleep(0.01)
            return await post_once(replica, route, request)

        post_once = remote_replica.RemoteReplica._post_once
        monkeypatch.setattr(remote_replica.RemoteReplica, "_post_once", post_once_both_are_in_use)
        admission = Admission(engine, 100, LengthHistory())
        async with asyncio.timeout(20), admission.admit(EpisodeState(0, "task", "harness", 1)) as admitted:
            await (admitted if is_admitted else engine).generate([5], Sampling(1, 1.0, 0))

    monkeypatch.setattr(NamingBackend, "complete", fail)
    with pytest.raises(InfrastructureError, match="the kernel failed"):
        with_engine(client, work)


def test_a_users_replica_that_was_down_gets_the_stages_weights_when_it_is_back(pair, tiny_model, monkeypatch):
    monkeypatch.setattr(replica_keeper, "_CHECK_SECONDS", 0.02)
    client, backends = pair
    backends[1].is_broken = True
    keeper = replica_keeper.ReplicaKeeper(Mock(), Mock(), client, None)

    def read_mark():
        return client.call(client.replicas[1], "GET", "/v1/models")["data"][0]["mark"]

    with keeper.running():
        assert keeper.load(WeightsRef(model=str(tiny_model), mark="next")) == client.replicas[0]
        backends[1].is_broken = False
        eventually(lambda: read_mark() == "next", 30)


def test_servers_that_list_no_mark_keep_the_trainers_weights():
    loaded_versions = []

    async def list_models(request):
        return json_response({"data": [{"id": "policy"}]})

    async def load(request):
        loaded_versions.append((await request.json())["version"])
        return json_response({})

    application = web.Application()
    application.add_routes([web.get("/v1/models", list_models), web.post("/weights", load)])
    with serving(application) as url:
        client = WeightSyncClient(url, KEY)
        keeper = replica_keeper.ReplicaKeeper(Mock(), Mock(), client, None)
        keeper.load(weights(0, "ours"))
        client.load(weights(1))
        with keeper.running():  # It looks at the servers once before the block begins.
            assert loaded_versions == [0, 1]


def test_a_broadcast_that_loses_a_replica_ends_the_trainer_while_the_others_still_wait(pair, monkeypatch):
    client, backends = pair
    exited = threading.Event()
    others_were_waiting = []

    async def wait_in_nccl(backend, phase, body):
        others_were_waiting.append(await asyncio.to_thread(exited.wait, 10))
        return {}

    for module in ("base", "nccl_engine"):
        monkeypatch.setitem(
            sys.modules, f"vllm.distributed.weight_transfer.{module}", Mock(WeightSource=object)
        )
    nccl = runpy.run_module("lorimer.training.distributed.nccl")  # An import would keep the mocks.
    monkeypatch.setattr(NamingBackend, "run_transfer_phase", wait_in_nccl, raising=False)
    monkeypatch.setattr(os, "_exit", lambda code: exited.set())
    backends[1].is_broken = True
    nccl["_TransferClient"](client, [1, 1]).update_weights({})
    assert others_were_waiting == [True]


def test_a_stored_log_is_bounded_and_holds_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-token-of-the-user")
    log = "starting\n" * MAX_LOG_BYTES + "given a-token-of-the-user and the-key-in-the-lease\nthe end\n"
    location = ServerLogs(FolderStore(str(tmp_path)), "the-key-in-the-lease").save("server", log)
    stored = (tmp_path / "logs/server.log").read_text()
    assert location == str(tmp_path / "logs/server.log")
    assert len(stored) == MAX_LOG_BYTES
    assert stored.endswith("given [HF_TOKEN] and [LORIMER_ENGINE_KEY]\nthe end\n")


@pytest.mark.slow
def test_a_run_goes_on_when_a_server_is_killed_and_its_replacement_joins(
    lorimer, tiny_config, finished, tmp_path, monkeypatch
):
    """Step 2 runs on the survivor alone. Step 3 waits for the replacement, so that step 4 can use it."""
    folder = tmp_path / "run"
    run_group = RolloutLoop._run_group
    generate = remote_replica.RemoteReplica.generate
    versions_by_url = {}
    killed = []

    async def kill_a_server_and_generate(replica, prompt, sampling):
        is_second_step = replica._engine.min_version == 1
        if is_second_step and not killed:
            port = int(replica.url.rpartition(":")[2])
            for child in psutil.Process().children():
                if any(
                    link.laddr.port == port and link.status == "LISTEN" for link in child.net_connections()
                ):
                    os.kill(child.pid, signal.SIGKILL)
                    killed.append(replica.url)
        generation = await generate(replica, prompt, sampling)
        versions_by_url.setdefault(replica.url, set()).update(generation.versions)
        return generation

    async def run_group_in_time(loop, collector, slot, *rest):
        engine = collector.runner.gateway.engine

        def is_replacement_ready():
            urls = replica_keeper.find_replica_urls(loop._run, "")
            servers = WeightSyncClient(",".join(urls), engine.http.headers["authorization"].split()[1])
            marks = [status.mark for status in replica_keeper.fetch_statuses(servers).values()]
            return marks == [engine.mark] * 2

        if loop._step_of(slot) == 3:
            await asyncio.to_thread(eventually, is_replacement_ready, 600)
        if loop._step_of(slot) == 4:
            await asyncio.to_thread(eventually, lambda: len(engine.replicas) == 2)
        await run_group(loop, collector, slot, *rest)

    monkeypatch.setattr(remote_replica.RemoteReplica, "generate", kill_a_server_and_generate)
    monkeypatch.setattr(RolloutLoop, "_run_group", run_group_in_time)
    settings = [
        "engine.replicas=2",
        "rounds=1",
        "train.steps=4",
        "train.skip_flat=false",
        "evaluation.episodes=1",
    ]
    settings += ["warm_start.demonstrations=0", "curriculum.probes=0", "curriculum.select=0"]
    settings.append(f"model={finished[0]}/prepare/warm-start/model")
    result = lorimer("run", tiny_config, "--out", folder, *(f"--set={setting}" for setting in settings))

    assert result.code == 0, result.err
    assert "will try again" not in result.err and "prompt tokens cached" in result.err
    first, second, replacement = versions_by_url
    survivor = second if [first] == killed else first
    assert versions_by_url[killed[0]] == {0}
    assert versions_by_url[survivor] == {0, 1, 2, 3}
    assert versions_by_url[replacement] == {3}

    run = Run(FolderStore(str(folder)))
    for steps_done, scores in enumerate(run.load_round_scores(1)):
        assert scores.versions == [steps_done] and not scores.lost
    updates = run.load_step_metrics(run.graph.unit("train", 1))
    assert any(update.gradient_norm for update in updates[:3])
    assert all(update.logprob_gap < 1e-3 for update in updates)
    logs = sorted((folder / "logs").iterdir())
    assert len(logs) == 3 and all("serving" in log.read_text() for log in logs)
    assert any(f"(exit code -9); its log is {log}" in result.err for log in logs)
