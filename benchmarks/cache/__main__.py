"""Run the same episodes with each way of admitting them, and end with one line of JSON.

The episodes run in sandboxes, under a black-box harness, and reach a `lorimer engine` through the gateway.
Name some of the ways to run only those. With --vllm the server runs vLLM, whose own counters are shown too.
"""

import argparse
import json
import math
import os
import re
import secrets
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks.cache import work
from lorimer.core.records.episodes import Batch
from lorimer.gateway.settings import EpisodeConfig
from lorimer.inference.server.local import run_local_servers
from lorimer.inference.settings import KEY_VARIABLE
from lorimer.inference.weight_sync import WeightsRef, WeightSyncClient
from lorimer.model.token_tree import TokenTree
from lorimer.rollout.black_box import BlackBox
from lorimer.rollout.collect import Collector
from lorimer.rollout.episode import Assignment
from lorimer.rollout.rollouts import Rollouts
from lorimer.rollout.samplers import RemoteSampler, ServerEndpoint, TokenizerOnlySampler
from lorimer.sandbox.settings import SandboxConfig

_VLLM_BLOCK_TOKENS = 32


@dataclass(frozen=True)
class _Way:
    by_cache: bool
    hold_seconds: float = 0
    concurrency: int = 64


_WAYS = {
    "by-count": _Way(by_cache=False),
    "one-at-a-time": _Way(by_cache=False, concurrency=1),
    "white-box": _Way(by_cache=True, hold_seconds=math.inf),
    "built-in-recipe": _Way(by_cache=True, hold_seconds=120),
    "own-recipe": _Way(by_cache=True),
}


@contextmanager
def _serve(model: Path, uses_vllm: bool) -> Iterator[tuple[WeightSyncClient, psutil.Process]]:
    settings = [f"episode.context_tokens={work.CONTEXT_TOKENS}", f"episode.cache_tokens={work.CACHE_TOKENS}"]
    if uses_vllm:
        blocks = work.CACHE_TOKENS // _VLLM_BLOCK_TOKENS
        flags = [f"--block-size={_VLLM_BLOCK_TOKENS}", f"--num-gpu-blocks-override={blocks}"]
        settings += ["engine.kind=vllm", "train.precision=float32", f"engine.arguments={json.dumps(flags)}"]
    arguments = [f"--model={model}", *(f"--set={setting}" for setting in settings)]
    key = secrets.token_urlsafe(24)
    variables = {KEY_VARIABLE: key, "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
    with run_local_servers("server", arguments, [variables], lambda name, log: "not kept", print) as servers:
        yield WeightSyncClient(servers.list_urls()[0], key), psutil.Process(servers.replicas[0].process.pid)


def _run_episodes(way: _Way, sampler: RemoteSampler, groups: list[list[Assignment]]) -> Batch:
    config = EpisodeConfig(max_turns=40, reply_tokens=4, context_tokens=work.CONTEXT_TOKENS)
    black_box = BlackBox(work.HARNESS, work.build_recipe(way.hold_seconds), None)

    async def collect(collector: Collector) -> Batch:
        runner = collector.runner if way.by_cache else replace(collector.runner, admission=None)
        return await Collector(runner, way.concurrency).collect(groups)

    rollouts = Rollouts(sampler, config, SandboxConfig(), {work.HARNESS: black_box})
    batch = rollouts.run_with_collector(collect, lambda: None)
    if batch.lost:
        raise SystemExit(batch.dropped_notice)
    return batch


def _count_least_prefill(batch: Batch) -> int:
    """Return the prompt tokens that an engine with an endless cache would compute."""
    tree = TokenTree()
    tokens = 0
    for episode in batch.episodes:
        for call, prompt in zip(episode.calls, episode.prompts(), strict=True):
            path: list[int] = []
            tokens += tree.grow(path, prompt)
            tree.grow(path, prompt + call.completion_token_ids[:-1])  # Decoding has computed these.
    return tokens


def _read_vllm_counters(server: psutil.Process) -> dict[str, int]:
    """Return some counters of the vLLM that this server has started."""
    command = server.children()[0].cmdline()
    port = command[command.index("--port") + 1]
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        metrics = response.read().decode()
    pattern = r"^vllm:(prefix_cache_queries|prefix_cache_hits|num_preemptions)_total\S* (\S+)"
    return {f"vllm_{name}": round(float(value)) for name, value in re.findall(pattern, metrics, re.MULTILINE)}


def _count_cpu_seconds(server: psutil.Process) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in [server, *server.children(recursive=True)]))


def _summarize(batch: Batch) -> dict[str, float]:
    queries = sum(episode.cache_queries for episode in batch.episodes)
    prefill_tokens = queries - sum(episode.cache_hits for episode in batch.episodes)
    return {
        "prefill_tokens": prefill_tokens,
        "times_least": round(prefill_tokens / _count_least_prefill(batch), 2),
        "hit_rate": round(1 - prefill_tokens / queries, 3),
        "seconds": round(batch.seconds, 1),
        "mean_final_tokens": round(fmean(len(episode.prompts()[-1]) for episode in batch.episodes)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=list(_WAYS), help=", ".join(_WAYS))
    parser.add_argument("--vllm", action="store_true")
    arguments = parser.parse_args()
    ways = {name: _WAYS[name] for name in arguments.ways}

    results = {}
    with tempfile.TemporaryDirectory(prefix="lorimer-") as scratch:
        model = Path(scratch, "model")
        work.save_model(model)
        groups = work.plan_groups(Path(scratch))
        with _serve(model, arguments.vllm) as (client, server):
            sampler = RemoteSampler(
                ServerEndpoint(client.url, client.key, "tiny"), TokenizerOnlySampler(model)
            )
            for name, way in ways.items():
                client.load(WeightsRef(model=str(model), keeps_model=True))  # This empties the cache.
                counters_before = _read_vllm_counters(server) if arguments.vllm else {}
                cpu_seconds_before = _count_cpu_seconds(server)

                figures = _summarize(_run_episodes(way, sampler, groups))
                figures["server_cpu_seconds"] = round(_count_cpu_seconds(server) - cpu_seconds_before, 1)
                for counter, value in (_read_vllm_counters(server) if arguments.vllm else {}).items():
                    figures[counter] = value - counters_before[counter]
                print(f"{name}: {figures}", flush=True)
                results[name] = figures
    print(json.dumps({"name": "cache", **results}))


if __name__ == "__main__":
    main()
