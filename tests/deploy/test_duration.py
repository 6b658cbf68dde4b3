"""The hours that `doctor` and `submit --dry-run` estimate, beside other trainers' published figures."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from lorimer.config.loading import build_config, load_config
from lorimer.deploy.duration import Workload, estimate_duration, format_range
from lorimer.deploy.speed import FAST, SLOW, EpisodeSize, Speed
from lorimer.model.operations import measure_operations
from lorimer.training.memory import measure_dimensions
from support.model_sizes import make_config

EXAMPLES = Path(__file__).parents[2] / "examples/gpu"
EPISODES = {"demonstration": 0, "probe": 400, "training": 0, "evaluation": 1000}
WORKLOAD = Workload(tasks=100, episodes=EPISODES, gate_sandboxes=700, gpus=8)


@cache
def measure(model):
    return measure_dimensions(make_config(model)), measure_operations(make_config(model))


def estimate(*settings, takes_turns=False):
    """Return the case of full episodes, for one-node.toml with these settings."""
    config = load_config(EXAMPLES / "one-node.toml", settings).config
    return estimate_duration(config, "train", WORKLOAD, *measure(config.model), takes_turns).cases[-1]


def make_speeds(model, episode, *settings):
    config = build_config({"model": model}, "test", settings).config
    paces = [replace(pace, turn_seconds=0, sandbox_seconds=0) for pace in (FAST, SLOW)]
    return [Speed(config, *measure(model), episode, pace) for pace in paces]


# The makers give 3.3 billion for Qwen3-30B-A3B, with its 0.3 billion of embeddings, and 3.6 for gpt-oss-20b.
@pytest.mark.parametrize(
    ("model", "billions", "full_layers"),
    [
        ("Qwen3-4B", 4.0, 36),
        ("Qwen3-30B-A3B", 3.0, 48),
        ("gpt-oss-20b-BF16", 3.6, 12),
        ("Qwen3.5-9B", 7.9, 8),
    ],
)
def test_active_parameters_and_layers_of_full_attention(model, billions, full_layers):
    _, operations = measure(model)
    assert round(operations.count_active_parameters() / 1e9, 1) == billions
    assert operations.full_layers == full_layers


# These are from prime-rl's benchmarks/results, on H100s.
@pytest.mark.parametrize(
    ("model", "gpus", "lora_rank", "tokens", "tokens_per_second"),
    [
        ("Qwen3-4B", 1, 16, 16_384, 6230),
        ("Qwen3-4B", 1, 16, 65_536, 4160),
        ("Qwen3-4B", 8, 0, 16_384, 26_030),
        ("Qwen3-4B", 8, 0, 65_536, 28_970),
        ("Qwen3-30B-A3B", 8, 16, 16_384, 33_100),
        ("Qwen3-30B-A3B", 8, 16, 65_536, 23_390),
    ],
)
def test_the_trainers_speeds_span_those_that_they_come_from(
    model, gpus, lora_rank, tokens, tokens_per_second
):
    episode = EpisodeSize(tokens, sampled_tokens=0, turns=1, slowest=1)
    fast, slow = make_speeds(model, episode, f"train.gpus={gpus}", f"train.lora_rank={lora_rank}")
    assert fast.time_update(1) < tokens / tokens_per_second < slow.time_update(1)


# These are NeMo RL 0.5's on-policy steps of 2,048 replies of up to 4,096 tokens, on H100s.
@pytest.mark.parametrize(
    ("model", "gpus", "gpus_per_replica", "tokens", "sampled_tokens", "seconds"),
    [
        ("Llama-3.1-8B", 16, 1, 1146, 1019, 92.8),
        ("Qwen3-30B-A3B", 32, 2, 3298, 3196, 198),
        ("Qwen3-32B", 32, 4, 3354, 3251, 376),
    ],
)
def test_published_steps_are_within_the_range(model, gpus, gpus_per_replica, tokens, sampled_tokens, seconds):
    episode = EpisodeSize(tokens, sampled_tokens, turns=1, slowest=4096 / sampled_tokens)
    settings = [f"train.gpus={gpus}", f"engine.gpus={gpus_per_replica}", "episode.concurrency=2048"]
    speeds = make_speeds(model, episode, *settings, f"engine.replicas={gpus // gpus_per_replica}")
    least, most = [
        speed.time_batch(2048) + speed.time_update(2048, extra_forward_passes=1) for speed in speeds
    ]
    print(f"{model}: {least:.0f} to {most:.0f} s, published {seconds}")
    assert least < seconds < most


def test_overlap_hides_the_quicker_of_rollouts_and_updates():
    overlapped = estimate()
    stages = {stage: most for stage, (_, most) in overlapped.stage_hours.items()}
    hidden = sum(stages.values()) - overlapped.hours[1]
    assert hidden == pytest.approx(min(stages["rollouts"], stages["updates"]), rel=0.03)
    assert overlapped.gpu_hours[1] == 8 * overlapped.hours[1]

    for case in (estimate("train.max_staleness=0"), estimate(takes_turns=True)):
        assert case.hours[1] == pytest.approx(sum(most for _, most in case.stage_hours.values()))


def test_only_a_larger_cache_helps_once_the_cache_is_full():
    def time_rollouts(*settings):
        return estimate(*settings).stage_hours["rollouts"][0]

    assert time_rollouts("episode.concurrency=1024") == time_rollouts("episode.concurrency=128")
    assert time_rollouts("episode.concurrency=4") > 2 * time_rollouts()
    assert time_rollouts("engine.gpu_share=0.3") > 1.2 * time_rollouts()


@pytest.mark.parametrize(
    ("bounds", "text"), [((0.01, 0.04), "0.1"), ((0.46, 9.96), "0.5 to 10"), ((12.4, 1249), "12 to 1,200")]
)
def test_a_range_has_two_digits(bounds, text):
    assert format_range(bounds) == text


def test_both_commands_give_the_same_range_from_a_config_alone(lorimer, tmp_path):
    make_config("Qwen3.5-9B").save_pretrained(tmp_path)
    flags = [EXAMPLES / "qwen3.5-9b-claude-code.toml", f"--set=model={tmp_path}"]
    duration = lorimer("submit", *flags, "--target=argo", "--dry-run", "--json").json()["duration"]
    table = lorimer("submit", *flags, "--target=argo", "--dry-run").out
    checks = {
        check["check"]: check["detail"] for check in lorimer("doctor", *flags, "--json").json()["checks"]
    }

    assert (
        f"{format_range(duration['hours'])} hours, or {format_range(duration['gpu_hours'])} GPU"
        in checks["time"]
    )
    assert all(format_range(case["hours"]) in table for case in duration["cases"])
    for output in (table, checks["time"]):
        assert "H100" in output and "has not been compared" in output


def test_a_dry_run_counts_the_routing_of_two_checkpoints_batches(lorimer, tmp_path):
    make_config("Qwen3-30B-A3B-Instruct-2507").save_pretrained(tmp_path)
    flags = [EXAMPLES / "qwen3-30b-claude-code.toml", f"--set=model={tmp_path}", "--target=argo"]
    storage = lorimer("submit", *flags, "--dry-run", "--json").json()["storage_bytes"]
    assert storage["routing"] == 22 * 64 * 131_072 * 48 * 8
