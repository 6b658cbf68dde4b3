"""A stage's workers, as threads or processes on this machine. Results are compared with a stage's alone."""

import asyncio
import re
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial

import pytest

from lorimer.core.errors import InfrastructureError
from lorimer.core.progress import Progress
from lorimer.pipeline.context.platforms import WORKER_MODULE, LocalPlatform
from lorimer.pipeline.context.run_context import build_context
from lorimer.pipeline.stages.prepare import prepare
from lorimer.pipeline.task_pool.admission import admit_tasks
from lorimer.pipeline.workers import messages, worker_main
from lorimer.pipeline.workers.episodes import EpisodeHandler
from lorimer.pipeline.workers.gate import GateHandler
from lorimer.pipeline.workers.messages import Failure, Inbox, Lease, Work
from lorimer.rollout.admission.scheduler import Admission
from lorimer.runs.run import Run
from lorimer.sandbox.local import LocalSandboxes
from lorimer.store.documents import load_if_exists, save
from lorimer.store.folder import FolderStore
from lorimer.synthesis.gate.cache import GateCache
from support.model_servers import KEY, model_server
from support.runs import read_json
from support.servers import eventually
from support.tasks import make_task

EVALUATION = "prepare/base-scores/episodes.json"


class Messages(Progress):
    def __init__(self):
        self.text = ""

    def say(self, message):
        self.text += f"{message}\n"

    warn = say


class ThreadWorkers(LocalPlatform):
    """The stage sees its workers only once all have joined, so that none misses the work by being slow."""

    def __init__(self, run, progress):
        super().__init__(run, progress)
        self.store = run.store
        self.worker_pods = 2
        self.job = None

    @contextmanager
    def start_workers(self, name):
        with ExitStack() as stack:
            for number in range(self.worker_pods):
                self.start_one(stack, name, number)
            eventually(lambda: len(self.store.names(messages.outbox_key(name))) == self.worker_pods)
            self.job = name
            yield

    def start_one(self, stack, job, number):
        thread = threading.Thread(target=worker_main._Worker(self.store, job, f"worker-{number}").run)
        thread.start()
        stack.callback(thread.join)

    def have_work(self):
        names = self.store.names(messages.outbox_key(self.job)) if self.job else []
        inboxes = [load_if_exists(self.store, messages.inbox_key(self.job, name), Inbox) for name in names]
        return bool(names) and all(inbox and inbox.requests for inbox in inboxes)


class WaitingSandboxes(LocalSandboxes):
    """The stage's sandboxes, which would otherwise finish so little work before a worker has started."""

    def __init__(self, config, is_released):
        super().__init__(config)
        self._is_released = is_released

    @asynccontextmanager
    async def open(self, task, recipe=None):
        while not self._is_released():
            await asyncio.sleep(0.01)
        async with super().open(task, recipe) as sandbox:
            yield sandbox


def build_stage(folder, platform_type=None):
    """Return a stage's context. With workers, its own sandboxes wait until it has tried to start them."""
    run = Run(FolderStore(str(folder)))
    context = build_context(run, Messages())
    if platform_type is None:
        return context
    platform = platform_type(run, context.progress)

    def is_released():
        return platform.job is not None

    sandboxes = partial(WaitingSandboxes, run.config.sandbox, is_released)
    return replace(context, platform=platform, remote_sandboxes=sandboxes)


def count_shared(context, what):
    return sum(map(int, re.findall(rf"joined, and ran (\d+) of \d+ {what}", context.progress.text)))


@pytest.fixture(scope="module")
def start_run(lorimer, tiny_config, tmp_path_factory):
    def start(settings=""):
        folder = tmp_path_factory.mktemp("started") / "run"
        command = ["stage", "start", "--run", folder, "--config", tiny_config, "--goal", "evaluate"]
        result = lorimer(*command, "--settings", f"episode.concurrency=1 {settings}")
        assert result.code == 0, result.err
        return folder

    return start


# The gate


@pytest.fixture(scope="module")
def started(start_run):
    return start_run()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("tasks")
    changes = {
        "first": {},
        "unsolved": {"solution/solve.sh": "#!/bin/bash\ntrue\n"},
        "unverified": {"solution/solve.sh": None, "instruction.md": "Leave a marker that is called done."},
        "unreadable": {"task.toml": "["},
        "repeated": {},
        "held-out": {},
        "untested": {"tests/test.sh": None},
    }
    return {name: make_task(parent / name, files) for name, files in changes.items()}


def admit(context, folders):
    cache = GateCache([context.run.store], "")
    admitted, skipped = admit_tasks(context, "", folders, lambda name, _: name == "held-out", cache)
    store = context.run.store
    assert "unverified: it is unverified" in context.progress.text
    assert not store.exists(messages.FOLDER)
    return admitted, skipped, [store.names(key) for key in ("tasks", "gate", "references/1")]


@pytest.fixture(scope="module")
def admitted_alone(started, folders, tmp_path_factory):
    outcome = admit(build_stage(shutil.copytree(started, tmp_path_factory.mktemp("alone") / "run")), folders)
    assert [entry.name for entry in outcome[0]] == ["first", "unverified", "held-out"]
    return outcome


@pytest.fixture
def run_folder(started, tmp_path):
    return shutil.copytree(started, tmp_path / "run")


def test_the_gate_gives_the_same_results_with_workers(run_folder, folders, admitted_alone):
    context = build_stage(run_folder, ThreadWorkers)
    assert admit(context, folders) == admitted_alone
    assert count_shared(context, "checks") >= 2


def test_no_worker_starts_for_work_that_the_stage_runs_at_once(run_folder, folders):
    context = build_stage(run_folder)
    context = replace(context, platform=ThreadWorkers(context.run, context.progress))
    admit(context, {"unverified": folders["unverified"]})
    assert "worker" not in context.progress.text


@pytest.mark.long
@pytest.mark.parametrize(
    ("stop", "warning"),
    [(signal.SIGKILL, "no longer answers"), (signal.SIGTERM, "stopped: it was told to stop")],
)
def test_the_stage_finishes_the_work_of_a_worker_that_is_killed(
    run_folder, folders, admitted_alone, monkeypatch, stop, warning
):
    class DoomedWorker(ThreadWorkers):
        def start_workers(self, name):
            self.worker_pods = 1
            return super().start_workers(name)

        def start_one(self, stack, job, number):
            command = [sys.executable, "-m", WORKER_MODULE, self.store.locate(), job]
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.kill)

            def kill_when_busy():
                eventually(self.have_work)
                process.send_signal(stop)
                process.wait()
                if stop == signal.SIGKILL:
                    monkeypatch.setattr(messages, "SILENCE_SECONDS", 0.1)

            killer = threading.Thread(target=kill_when_busy)
            killer.start()
            stack.callback(killer.join)

    context = build_stage(run_folder, DoomedWorker)
    assert admit(context, folders) == admitted_alone
    assert warning in context.progress.text


@pytest.mark.parametrize(
    ("error", "warning"),
    [(InfrastructureError, "gets no more work, because it keeps failing"), (KeyError, "which stopped")],
)
def test_the_stage_finishes_the_work_of_workers_that_fail(
    run_folder, folders, admitted_alone, monkeypatch, error, warning
):
    async def fail(self, request):
        raise error("this node is broken")

    monkeypatch.setattr(GateHandler, "handle", fail)
    context = build_stage(run_folder, ThreadWorkers)
    assert admit(context, folders) == admitted_alone
    assert len(re.findall(f"{warning}: .*this node is broken", context.progress.text)) == 2


@pytest.mark.parametrize("is_refused", [False, True])
def test_the_stage_does_not_wait_for_workers_that_never_start(
    run_folder, folders, admitted_alone, is_refused
):
    class NoRoom(ThreadWorkers):
        @contextmanager
        def start_workers(self, name):
            self.job = name
            if is_refused:
                raise InfrastructureError("the quota allows no Job")
            yield

    context = build_stage(run_folder, NoRoom)
    assert admit(context, folders) == admitted_alone
    assert "0 workers joined, and ran 0 of 7 checks" in context.progress.text
    assert ("did not start: the quota allows no Job" in context.progress.text) == is_refused


def test_a_worker_ends_when_its_stage_no_longer_renews_the_lease(run_folder, monkeypatch):
    store = FolderStore(str(run_folder))
    save(store, messages.LEASE_KEY, Lease(job="ours", work=Work(kind="gate"), renewals=0))
    assert worker_main._Worker(store, "earlier", "worker").run() == 0
    assert not store.exists(messages.outbox_key("earlier"))

    thread = threading.Thread(target=worker_main._Worker(store, "ours", "worker").run, daemon=True)
    thread.start()
    eventually(lambda: store.exists(messages.outbox_key("ours", "worker")))
    monkeypatch.setattr(messages, "SILENCE_SECONDS", 0.1)
    eventually(lambda: not thread.is_alive())


# Episodes


@pytest.fixture(scope="module")
def server_url(tiny_model):
    with model_server(tiny_model) as (_, control), pytest.MonkeyPatch.context() as patch:
        patch.setenv("LORIMER_ENGINE_KEY", KEY)
        yield control.url


@pytest.fixture(scope="module")
def gated(start_run, server_url):
    """A run whose tasks have passed the gate, and the episodes that its stage then runs alone."""
    folder = start_run(f"engine.url={server_url} evaluation.episodes=4")
    alone = build_stage(shutil.copytree(folder, folder.with_name("alone")))
    prepare(alone)
    for key in ("tasks", "references", "prepare/tasks"):
        shutil.copytree(folder.with_name("alone") / key, folder / key)
    return folder, read_episodes(alone.run)


def read_episodes(run):
    batch = run.load_batch(EVALUATION)
    assert not batch.lost
    return [
        (episode.task, episode.harness, episode.reward, [call.completion_token_ids for call in episode.calls])
        for episode in batch.episodes
    ]


@pytest.mark.long
def test_an_evaluation_has_the_same_episodes_with_workers_that_divide_the_cache(gated, tmp_path, monkeypatch):
    shares = []
    set_cache_share = Admission.set_cache_share

    def record_share(self, share):
        shares.append((self, share))
        set_cache_share(self, share)

    monkeypatch.setattr(Admission, "set_cache_share", record_share)
    context = build_stage(shutil.copytree(gated[0], tmp_path / "run"), ThreadWorkers)
    prepare(context)
    assert read_episodes(context.run) == gated[1]
    assert count_shared(context, "episodes") >= 2
    assert len({admission for admission, share in shares if share == 1 / 3}) == 3


@pytest.mark.long
def test_an_episode_that_a_worker_drops_is_not_lost(gated, tmp_path, monkeypatch):
    async def drop(self, request):
        return Failure(error="its sandbox was lost")

    monkeypatch.setattr(EpisodeHandler, "handle", drop)
    context = build_stage(shutil.copytree(gated[0], tmp_path / "run"), ThreadWorkers)
    prepare(context)
    assert read_episodes(context.run) == gated[1]
    assert "keeps failing: its sandbox was lost" in context.progress.text


@pytest.mark.long
def test_a_stage_resumes_with_the_episodes_of_its_workers(gated, tmp_path, monkeypatch):
    def fail(*_):
        raise InfrastructureError("the store is down")

    folder = shutil.copytree(gated[0], tmp_path / "run")
    interrupted = build_stage(folder, ThreadWorkers)
    with monkeypatch.context() as patch, pytest.raises(InfrastructureError, match="the store is down"):
        patch.setattr(Run, "save_batch", fail)
        prepare(interrupted)
    assert count_shared(interrupted, "episodes") >= 2

    monkeypatch.setattr(LocalSandboxes, "open", fail)
    resumed = build_stage(folder)
    prepare(resumed)
    assert read_episodes(resumed.run) == gated[1]


@pytest.mark.slow
def test_a_whole_run_learns_the_same_with_workers(
    lorimer, finished, tiny_config, server_url, tmp_path, monkeypatch
):
    monkeypatch.setattr("lorimer.pipeline.context.run_context.LocalPlatform", ThreadWorkers)
    folder = tmp_path / "run"
    settings = [f"--set=engine.url={server_url}", "--set=episode.concurrency=1"]
    result = lorimer("run", tiny_config, "--out", folder, *settings)
    assert result.code == 0, result.err
    assert set(re.findall(r"joined, and ran [1-9]\d* of \d+ (\w+)", result.err)) == {"checks", "episodes"}

    for key in ("prepare/tasks/split.json", "prepare/probes/pass-rates.json", "round-2/synthesis/pool.json"):
        assert read_json(folder / key) == read_json(finished[0] / key)
    assert read_json(folder / "summary.json") == read_json(finished[0] / "summary.json")
