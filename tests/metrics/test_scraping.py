"""A real Prometheus scrapes real processes."""

import re
from pathlib import Path

import pytest
import requests
from prometheus_client import generate_latest

from lorimer.inference.engine import Sampling
from lorimer.inference.weight_sync import WeightsRef
from lorimer.metrics.registry import REGISTRY
from support.model_servers import KEY, model_server, replies
from support.prometheus import prometheus, read_samples, scrape
from support.runs import read_json
from support.servers import eventually, free_ports

pytestmark = pytest.mark.long

REFERENCE = Path(__file__).parents[2] / "docs/reference/metrics.md"
PROMPT = list(range(2, 40))


def scraping(folder, ports):
    return prometheus(folder, {"static_configs": [{"targets": [f"127.0.0.1:{port}" for port in ports]}]})


def query(ask, expression):
    return [float(series["value"][1]) for series in ask("query", query=expression)["result"]]


def test_a_model_server_reports_its_tokens_cache_and_weights_on_a_port_of_their_own(tiny_model, tmp_path):
    (port,) = free_ports(1)
    with (
        scraping(tmp_path, [port]) as ask,
        model_server(tiny_model, LORIMER_METRICS_PORT=str(port)) as started,
    ):
        control = started[1]
        control.load(WeightsRef(model=str(tiny_model), version=7))
        said = [replies(control, PROMPT, [Sampling(5, 1.0, seed)])[0] for seed in range(2)]
        sampled = sum(len(generation.tokens) for generation in said)
        eventually(lambda: query(ask, "lorimer_engine_sampled_tokens_total") == [sampled], seconds=60)

        text = scrape(port)
        headers = {"Authorization": f"Bearer {KEY}"}
        assert requests.get(f"{control.url}/metrics", headers=headers).status_code == 404

    samples = read_samples(text)
    assert samples["lorimer_engine_prompt_tokens_total"] == 2 * len(PROMPT)
    assert samples["lorimer_engine_cached_tokens_total"] == said[1].cache_hits > 0
    assert (samples["lorimer_engine_weight_version"], samples["lorimer_engine_serving"]) == (7, 1)
    assert samples["lorimer_engine_requests_running"] == samples["lorimer_engine_requests_waiting"] == 0
    assert 0 < samples["lorimer_engine_cache_usage_ratio"] < 1
    assert "lorimer_trainer_loss" not in samples and KEY not in text and str(tiny_model) not in text


@pytest.mark.slow
def test_a_run_its_trainer_and_its_model_server_are_each_scraped(lorimer, tiny_config, tmp_path, monkeypatch):
    port = 24700  # its children take the next two, so it must lie below the ports that the system hands out
    monkeypatch.setenv("LORIMER_METRICS_PORT", str(port))
    settings = ["rounds=1", "train.cpu_ranks=2", "warm_start.demonstrations=0", "curriculum.probes=0"]
    settings += ["evaluation.episodes=1", "reward.function=" + str(tmp_path / "reward.py:score")]
    (tmp_path / "reward.py").write_text(
        "def score(episode):\n    return len(str(episode.messages)) % 7 / 7\n"
    )
    before = read_samples(generate_latest(REGISTRY).decode())

    with scraping(tmp_path, [port, port + 1, port + 2]) as ask:
        result = lorimer("run", tiny_config, "--out", tmp_path / "run", *(f"--set={one}" for one in settings))
        assert result.code == 0, result.err

        def highest(name, offset):
            return query(ask, f'max_over_time({name}{{instance="127.0.0.1:{port + offset}"}}[1h])')

        assert highest("lorimer_episodes_running", 0)[0] > 0
        assert highest("lorimer_engine_sampled_tokens_total", 2)[0] > 0
        # The ranks may end before their last step is scraped.
        (step,) = highest("lorimer_trainer_step", 1)
        updates = [read_json(path) for path in sorted(tmp_path.glob("run/round-1/train/update-*.json"))]
        tokens = sum(update["tokens_computed"] for update in updates[: int(step)])
        assert highest("lorimer_trainer_tokens_total", 1) == [tokens] and tokens > 0
        assert highest("lorimer_trainer_loss", 1)[0] in [update["loss"] for update in updates]
        assert highest("lorimer_trainer_loss", 0) == [] or "lorimer_trainer_loss" in before

        names = {name for name in ask("label/__name__/values") if name.startswith("lorimer_")}
    documented = set(re.findall(r"`(lorimer_\w+)", REFERENCE.read_text()))
    assert {re.sub("_(bucket|sum|count)$", "", name) for name in names} == documented

    samples = read_samples(scrape(port))
    scores = [read_json(path) for path in tmp_path.glob("run/**/scores*.json")]
    count = "lorimer_episode_duration_seconds_count"
    assert samples[count] - before[count] == sum(len(one["episodes"]) for one in scores)
    assert samples["lorimer_episodes_running"] == before["lorimer_episodes_running"]
